-- Migrates format 2 to format 3.

-- A call's number in its conversation, from 1, or NULL for a single prompt. A conversation is the calls that share
-- a purpose and a candidate. After step 1, `prompt` holds only the notice that the step adds.
ALTER TABLE calls ADD COLUMN step INTEGER;
-- Text: JSON of a step's tool calls, and of its reply in the provider's own format.
ALTER TABLE calls ADD COLUMN message TEXT;

CREATE TABLE tool_results (
    call INTEGER NOT NULL,
    call_index INTEGER NOT NULL,  -- among the tool calls of that reply
    result TEXT NOT NULL,  -- text: JSON of ratchet.runner.llm.tools.toolbox.ToolResult
    PRIMARY KEY (call, call_index)
);

-- What an agent leaves for later attempts. A candidate's `stage` can also be `suspended` in this format.
CREATE TABLE notes (
    id INTEGER PRIMARY KEY,
    branch TEXT NOT NULL,
    layer TEXT NOT NULL,
    candidate INTEGER NOT NULL,
    text TEXT NOT NULL,
    UNIQUE (candidate, text)
);
