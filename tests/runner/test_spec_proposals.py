import pytest

from ratchet.runner.llm.tools.conversation import ConversationLimits
from ratchet.runner.spec.attempts import TOO_BIG_REASON, NoEditsError, apply_proposal_to_head
from ratchet.runner.spec.proposals import convert_transcript
from tests.support.conversations import (
    build_call,
    build_chat_response,
    conversation,  # noqa: F401 - a fixture
)
from tests.support.model_server import Response

# ruff: noqa: F811 - parameters name the imported fixture


@pytest.mark.parametrize(
    ("response", "expected_reason"),
    [
        (build_chat_response(build_call("read_file")), TOO_BIG_REASON),
        ("TOO BIG", TOO_BIG_REASON),
        (Response(None, finish="content_filter"), "the reply was blocked"),
    ],
)
def test_conversation_without_edits_gives_reason_for_its_end(conversation, response, expected_reason):
    conversation.run_script(response, limits=ConversationLimits(max_steps=1))
    with pytest.raises(NoEditsError, match=expected_reason):
        apply_proposal_to_head(convert_transcript(conversation.transcript), {}, {})
