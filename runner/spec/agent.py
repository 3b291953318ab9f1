"""The conversations in which a model plans and builds with tools.

No tool runs a frozen check or reads one. Commands run in lanes of their own, which have no judge's container.
"""

from pydantic import Field

from ...kernel.experiment.write_boundary import BoundaryError
from ...kernel.file_trees import Files
from ..common.sensitive_files import has_secret_name, remove_secret_files
from ..config.model_config import ModelConfig
from ..evolution.proposers.agent.author import should_use_agent
from ..llm.providers.base import Reply
from ..llm.tools.toolbox import ToolArguments, ToolResult
from ..runtime.workspace.files import Workspace
from ..runtime.workspace.secret_files import create_command_lanes
from ..runtime.workspace.toolbox import NoArguments, WorkspaceToolbox
from .check_runner import CheckRunner
from .prompts import read_task_template
from .proposals import Proposal, read_proposal
from .session import Session

IMPORT_ROOTS = ("", "src")  # as for the project's pytest check


class SubmitArguments(ToolArguments):
    summary: str = Field(min_length=1, description="One sentence on what you changed.")


class SpecAgent:
    """Thread-safe, so that independent criteria are built concurrently."""

    def __init__(self, session: Session, check_runner: CheckRunner) -> None:
        self._session, self._check_runner = session, check_runner
        settings = session.settings
        self._lane_pool = create_command_lanes(
            check_runner.project, settings, check_runner.repo, check_runner.run_directory, settings.lane_count
        )

    def should_handle_step(self, step: str) -> bool:
        """A step that has a recorded reply continues as it began, even if `search.proposer` has changed."""
        session = self._session
        if session.find_transcript(step) or session.find_reply(step):
            return not session.find_reply(step)
        return should_use_agent(session.settings, remove_secret_files(self._check_runner.files))

    def request_plan(self, step: str, prompt: str) -> Reply:
        """Let the strongest model study the project, and return its answer to `prompt`."""
        toolbox = self._create_toolbox(self._check_runner.files)
        toolbox.tools = [tool for tool in toolbox.tools if tool.name != "edit_file"]
        self._session.run_conversation(step, f"{prompt}\n\n{read_task_template('plan_tools')}", toolbox)
        return self._read_proposal(step).reply

    def request_change(self, step: str, prompt: str, model: ModelConfig, base_files: Files) -> Proposal:
        toolbox = self._create_toolbox(base_files)
        toolbox.add_tool(
            "run_tests",
            "Check the syntax of your files, and run the project's own lint, build and tests, which must not "
            "start to fail. It does not run the hidden checks.",
            NoArguments,
            lambda _: self._run_tests(_restore_secret_files(toolbox.workspace.files, base_files), base_files),
        )
        toolbox.add_tool(
            "submit_candidate",
            "Submit your files to the hidden checks, and end the conversation.",
            SubmitArguments,
            lambda arguments: ToolResult(arguments.summary, is_final=True),
        )
        self._session.run_conversation(step, prompt, toolbox, model)
        return self._read_proposal(step)

    def _read_proposal(self, step: str) -> Proposal:
        proposal = read_proposal(self._session.branch_ledger, self._session.job_id, step)
        assert proposal
        return proposal

    def _create_toolbox(self, base_files: Files) -> WorkspaceToolbox:
        def check_edit(before: Files, after: Files) -> None:
            if hidden_paths := after.keys() & (base_files.keys() - before.keys()):
                raise BoundaryError(f"{min(hidden_paths)} may hold keys, and cannot be written")
            self._check_runner.validate_changes(base_files, _restore_secret_files(after, base_files))

        workspace = Workspace(self._check_runner.project, remove_secret_files(base_files), check_edit)
        return WorkspaceToolbox(
            workspace, self._lane_pool, self._session.settings.search.agent, IMPORT_ROOTS, adds_shell=True
        )

    def _run_tests(self, files: Files, base_files: Files) -> ToolResult:
        check_runner = self._check_runner
        if (static_result := check_runner.run_static_gates(files, base_files)).failed_at:
            return ToolResult(static_result.reason, is_error=True)
        results = check_runner.run_checks(files, check_runner.get_project_checks(files))
        reports = [
            f"The project's {result.check.name}: {'passed' if result.passed else 'failed'}.\n{result.transcript}"
            for result in results
        ]
        return ToolResult(
            "\n\n".join(reports) or "The syntax is valid. The project has no lint, build or tests.",
            is_error=not all(result.passed for result in results),
        )


def _restore_secret_files(files: Files, base_files: Files) -> dict[str, str]:
    return {**files, **{path: text for path, text in base_files.items() if has_secret_name(path)}}
