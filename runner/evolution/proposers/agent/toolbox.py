"""Assembles the agent proposer's tools for one candidate."""

from .....kernel.file_trees import Files
from .....kernel.ledger import BranchLedger
from .....kernel.ledger.candidates import Candidate
from ....config.agent_settings import AgentSettings
from ....runtime.task_evaluator import TaskEvaluator
from ....runtime.workspace.files import Workspace
from ....runtime.workspace.toolbox import NoArguments, WorkspaceToolbox
from .evaluation import EVALUATE_TOOL_NAME, EvaluationTools, SubmitCandidateArguments
from .history import HistoryTools, ReadHistoryArguments, WriteNoteArguments
from .tool_lanes import CommandLanes, ToolLanes


class AgentToolbox(WorkspaceToolbox):
    evaluation: EvaluationTools


def create_toolbox(
    task_evaluator: TaskEvaluator,
    lanes: ToolLanes,
    branch: BranchLedger,
    settings: AgentSettings,
    candidate: Candidate,
    parent_files: Files,
) -> AgentToolbox:
    task, history = task_evaluator.task, branch.public_history
    workspace = Workspace(task, parent_files, task_evaluator.check_edit)
    command_lanes = CommandLanes(lanes, task_evaluator.command_lanes)
    toolbox = AgentToolbox(workspace, command_lanes, settings, task.layout.roots)
    fingerprint, max_characters = task_evaluator.gates.evaluation_fingerprint, toolbox.max_content_characters
    parent = history.find_attempt(candidate.layer, candidate.parent)
    evaluation = toolbox.evaluation = EvaluationTools(
        task_evaluator, lanes, workspace, parent, max_characters
    )
    history_tools = HistoryTools(
        history, branch.notes, workspace, candidate.layer, fingerprint, candidate.id, max_characters
    )
    toolbox.add_tool(
        "run_tests",
        "Check your files against the rules, and run the tests that a candidate must pass. A hidden acceptance "
        "test reports only its name. To debug a test that you can read, use run_command with `python -m pytest`.",
        NoArguments,
        evaluation.run_tests,
    )
    toolbox.add_tool(
        "profile_candidate",
        "Run your files on the public cases under a profiler, and show which Python code takes the time.",
        NoArguments,
        evaluation.profile_candidate,
    )
    toolbox.add_tool(
        EVALUATE_TOOL_NAME,
        "Have the judge score your files on the public cases. Shows each case's score, metrics and feedback, and "
        "what your code printed or raised, so a temporary print reveals its inputs. It runs no tests.",
        NoArguments,
        evaluation.evaluate_public,
    )
    toolbox.add_tool(
        "read_history",
        "List the best and the latest attempts of this search, and their notes. With `candidate`, show one "
        "attempt whole: its result, feedback and diff.",
        ReadHistoryArguments,
        history_tools.read_history,
    )
    toolbox.add_tool(
        "write_note",
        "Leave a note that later attempts see in their prompt: what worked, what did not and why, or what to try "
        "next. They see nothing else of this conversation.",
        WriteNoteArguments,
        history_tools.write_note,
    )
    toolbox.add_tool(
        "submit_candidate",
        "Submit your files and end the conversation. If they fail a rule, a test or a public case, you get the "
        "failure instead, and can go on.",
        SubmitCandidateArguments,
        evaluation.submit_candidate,
    )
    return toolbox
