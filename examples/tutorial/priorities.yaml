goal: Let the person give tasks a priority, and see which open task to do next.
constraints:
  - Python 3 with the standard library only.
  - The existing commands print what they print now, and existing task files still load.
acceptance_criteria:
  - "`priority ID LEVEL` sets a task's priority to high, normal or low; any other level prints an error and exits with status 1."
  - description: "`next` prints the open task of the highest priority, and the oldest among equals, in the form that `list` uses."
    verify_command: python tasks.py add Paint && python tasks.py add Sand && python tasks.py priority 1 low && python tasks.py next
    output_assertion: 2 [open] Sand
ontology_schema:
  name: Task
  description: One thing that the person means to do.
  fields:
    - {name: id, type: integer, description: "Given once, and never used again."}
    - {name: title, type: string, description: What is to be done; not blank.}
    - {name: state, type: string, description: open or done.}
    - {name: priority, type: string, description: "high, normal or low; normal until it is set.", required: false}
metadata:
  seed_id: tutorial_priorities
