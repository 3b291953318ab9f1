"""Replays the edits of a recorded conversation with tools."""

from ...kernel.file_trees import Files
from ..config.agent_settings import AgentSettings
from ..evolution.proposers.agent.evaluation import EVALUATE_TOOL_NAME
from ..llm.tools.arguments import parse_arguments
from ..llm.tools.transcript import Transcript
from ..runtime.task_evaluator import TaskEvaluator
from ..runtime.workspace.files import Workspace
from ..runtime.workspace.toolbox import EDIT_TOOL_NAME, WorkspaceToolbox


def replay_edits(evaluator: TaskEvaluator, transcript: Transcript, parent_files: Files) -> list[Files]:
    """Run each successful `edit_file` call again, since no other tool can change the files.

    Return the versions that may have become the candidate: each one that was evaluated, and then the last one.
    """
    workspace = Workspace(evaluator.task, parent_files, evaluator.check_edit)
    toolbox = WorkspaceToolbox(workspace, evaluator.command_lanes, AgentSettings())
    edit_tool = next(tool for tool in toolbox.tools if tool.name == EDIT_TOOL_NAME)
    versions = []
    for step in transcript.steps:
        for call, result in step.calls:
            if call.name == EDIT_TOOL_NAME and result and not result.is_error:
                toolbox.run_tool(call.name, parse_arguments(edit_tool, call))
            elif call.name == EVALUATE_TOOL_NAME:
                versions.append(workspace.files)
            elif result and result.state_change:  # a command's scratch files, which an edit may copy
                toolbox.restore_state(result.state_change)
    return [*versions, workspace.files]
