"""The tools that every agent has: list_files, read_file, search_code, edit_file and run_command."""

import json
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Protocol, TypeVar

from pydantic import Field

from ....kernel.file_trees import Files
from ....sandbox.docker.lane import Lane
from ....sandbox.inside.candidate.command_job import MAX_SCRATCH_BYTES, SCRATCH_DIRECTORY
from ...common.diff import format_diff
from ...config.agent_settings import AgentSettings
from ...llm.prompts import truncate_middle
from ...llm.replies import EditError
from ...llm.replies.apply_reply import apply_edits
from ...llm.replies.edits import Edit, ReplaceEdit, WriteEdit, join_lines
from ...llm.tools.toolbox import Tool, ToolArguments, ToolResult
from .commands import CommandRequest, CommandResult, run_command
from .files import PROJECT_DIRECTORY, Workspace, WorkspaceError, normalize_path
from .listings import format_file_listing, format_numbered_lines
from .secret_files import SecretRedactor

EDIT_TOOL_NAME = "edit_file"
SEARCH_TIMEOUT_SECONDS = 10
SEARCH_COMMAND = ("python", "-I", "-m", "ratchet_inside.candidate.search_files")
MAX_EDIT_DIFF_CHARACTERS = 1200
RESERVED_CHARACTERS = 500  # of a result's limit, for the notes around its content

Result = TypeVar("Result")
Arguments = TypeVar("Arguments", bound=ToolArguments)


class LaneRunner(Protocol):
    """Lends a lane whose candidate container runs `candidate.candidate_job`, and has no key file."""

    def run_in_lane(self, operation: Callable[[Lane], Result]) -> Result: ...


class NoArguments(ToolArguments):
    pass


class ListFilesArguments(ToolArguments):
    path: str = Field(default=".", description="A directory, or a glob such as `src/*.py`.")


class ReadFileArguments(ToolArguments):
    path: str = Field(description="The file's path, relative to the project.")
    start_line: int = Field(default=1, ge=1, description="The first line to show.")
    end_line: int = Field(default=0, ge=0, description="The last line to show, or 0 for the file's end.")


class SearchCodeArguments(ToolArguments):
    pattern: str = Field(
        min_length=1,
        description="A Python regular expression, matched against each line. `(?i)` ignores case.",
    )
    path: str = Field(default=".", description="A file, a directory or a glob to search in.")
    context_lines: int = Field(default=0, ge=0, le=50, description="The lines to show around each match.")


class EditFileArguments(ToolArguments):
    path: str = Field(description="The file's path, relative to the project.")
    old_text: str = Field(
        default="",
        description="The text to replace, copied from the file without line numbers. It must match exactly "
        "one place. Omit it to write the whole file.",
    )
    new_text: str = Field(default="", description="The replacement, or the file's complete new content.")
    new_text_file: str = Field(
        default="",
        description="A file whose content is used as new_text. With it, code or numbers that a command wrote to "
        "a scratch file need not be typed out, and a scratch file can keep a version to return to.",
    )
    action: Literal["edit", "revert", "delete"] = Field(
        default="edit", description="`revert` undoes all your edits of the file, and `delete` removes it."
    )


class RunCommandArguments(ToolArguments):
    command: str = Field(min_length=1, description="The command line, such as `python -`.")
    stdin: str = Field(default="", description="The command's standard input, such as a Python script.")
    timeout_seconds: float = Field(default=0, ge=0, description="A shorter timeout, or 0 for the maximum.")
    without_edits: bool = Field(
        default=False,
        description="Run it on the project as it was before your edits. For a differential test, run one script "
        "both ways, and compare its outputs through a scratch file.",
    )


class WorkspaceToolbox:
    """A `Toolbox`. `add_tool` adds further tools, whose handlers may raise WorkspaceError."""

    def __init__(
        self,
        workspace: Workspace,
        lanes: LaneRunner,
        settings: AgentSettings,
        import_roots: Sequence[str] = ("",),
        adds_shell: bool = False,
    ) -> None:
        """`import_roots` are the project's directories that a command gets as PYTHONPATH.

        `adds_shell` is whether the image was built with shell tools, which applies only to the default base.
        """
        self.workspace, self._lanes, self._settings = workspace, lanes, settings
        self._import_roots = [f"{PROJECT_DIRECTORY}/{root}".rstrip("/") for root in import_roots]
        self.max_content_characters = settings.max_output_characters - RESERVED_CHARACTERS
        self._redactor = SecretRedactor(workspace.side)
        self.tools: list[Tool] = []
        self._handlers: dict[str, Callable[[Any], ToolResult]] = {}
        self.add_tool(
            "list_files",
            "List the project's files with their sizes, as editable or read-only.",
            ListFilesArguments,
            self._list_files,
        )
        self.add_tool(
            "read_file",
            "Show a file as it is now, with your edits. Each line starts with its number and a tab. One call "
            f"shows at most {self.max_content_characters:,} characters, and then says where to continue.",
            ReadFileArguments,
            self._read_file,
        )
        self.add_tool(
            "search_code",
            "Search the project's text files, and show each matching line as `path:line:text`.",
            SearchCodeArguments,
            self._search_code,
        )
        self.add_tool(
            EDIT_TOOL_NAME,
            "Replace one passage of an editable file, write a whole file, or revert or delete one. This is the only "
            f"way to change the project. A path directly in {SCRATCH_DIRECTORY}, "
            f"such as {SCRATCH_DIRECTORY}/bench.py, is a scratch file for run_command, and is never submitted.",
            EditFileArguments,
            self._edit_file,
        )
        self.add_tool(
            "run_command", self._describe_run_command(adds_shell), RunCommandArguments, self._run_command
        )

    def add_tool(
        self,
        name: str,
        description: str,
        arguments_type: type[Arguments],
        handler: Callable[[Arguments], ToolResult],
    ) -> None:
        self.tools.append(Tool(name, description, arguments_type))
        self._handlers[name] = handler

    def run_tool(self, name: str, arguments: ToolArguments) -> ToolResult:
        try:
            result = self._handlers[name](arguments)
        except (WorkspaceError, EditError) as error:
            result = ToolResult(str(error), is_error=True)
        text = self._redactor.redact_text(result.text, self.workspace.files)
        return replace(result, text=text, state_change=self.workspace.take_state_change())

    def restore_state(self, state_change: str) -> None:
        self.workspace.restore_state(state_change)

    def _describe_run_command(self, adds_shell: bool) -> str:
        experiment = self.workspace.side.experiment
        limits, shell_sentence = (
            experiment.limits,
            "The command line goes to bash, with the common shell tools.",
        )
        if experiment.image.base:
            shell_sentence = "Pipes and redirections work only if the project's image has a shell."
        elif not adds_shell:
            shell_sentence = (
                "There is no shell, and no program but python: no pipes, redirections, ls or grep."
            )
        return (
            f"Run a command in {PROJECT_DIRECTORY}, which holds the project with your edits, and show its output "
            "and exit status. To run a Python script, use the command `python -` with the script as `stdin`: it "
            f"can import the project's modules. {shell_sentence} "
            f"The container has no network, {limits.cpus:g} CPU and {limits.memory >> 20} MB of memory, and stops "
            f"a command after {self._settings.command_seconds:g} seconds. Only {SCRATCH_DIRECTORY} is writable. "
            f"Files directly in it are kept for your later commands, up to {MAX_SCRATCH_BYTES >> 20} MB in all; "
            "subdirectories and processes are not."
        )

    def _list_files(self, arguments: ListFilesArguments) -> ToolResult:
        paths = self.workspace.select_paths(arguments.path)
        return ToolResult(format_file_listing(self.workspace, paths, self.max_content_characters))

    def _read_file(self, arguments: ReadFileArguments) -> ToolResult:
        text = self.workspace.read_text(arguments.path)
        return ToolResult(
            format_numbered_lines(text, arguments.start_line, arguments.end_line, self.max_content_characters)
        )

    def _search_code(self, arguments: SearchCodeArguments) -> ToolResult:
        parameters = {
            "pattern": arguments.pattern,
            "paths": self.workspace.select_paths(arguments.path),
            "context_lines": arguments.context_lines,
            "max_characters": self.max_content_characters * 3 // 4,
        }
        timeout = min(SEARCH_TIMEOUT_SECONDS, self._settings.command_seconds)
        result = self._run_in_container(self.workspace.files, SEARCH_COMMAND, json.dumps(parameters), timeout)
        if result.exit_code is None:
            raise WorkspaceError(f"The search timed out after {timeout:g} seconds. Simplify `pattern`.")
        return ToolResult(result.output, is_error=bool(result.exit_code))

    def _edit_file(self, arguments: EditFileArguments) -> ToolResult:
        workspace, path = self.workspace, normalize_path(arguments.path)
        if arguments.action != "edit":
            if arguments.old_text or arguments.new_text or arguments.new_text_file:
                raise WorkspaceError(
                    f"`{arguments.action}` applies to the whole file, and takes only `path`."
                )
            text = workspace.initial_files.get(path) if arguments.action == "revert" else None
            if text is None and path not in workspace.files:
                workspace.read_text(path)  # raises if there is no such file
            workspace.write_text(path, text)
            return ToolResult(f"{'Deleted' if text is None else 'Reverted'} {path}.")
        if arguments.new_text_file and arguments.new_text:
            raise WorkspaceError("Give new_text or new_text_file, but not both.")
        new_text = (
            workspace.read_text(arguments.new_text_file) if arguments.new_text_file else arguments.new_text
        )
        new_lines = _split_lines(new_text)
        edit: Edit = WriteEdit(path, join_lines(new_lines))
        old_files = {path: workspace.files[path]} if path in workspace.files else {}
        if arguments.old_text.strip():
            edit = ReplaceEdit(path, _split_lines(arguments.old_text), new_lines)
            old_files = {path: workspace.read_text(path)}
        elif arguments.old_text:
            raise WorkspaceError("old_text is only whitespace. Include a neighbouring line of code.")
        elif not (new_text or "new_text" in arguments.model_fields_set):
            raise WorkspaceError("Give new_text, or another `action`.")
        new_files = apply_edits([edit], old_files)
        workspace.write_text(path, new_files[path])
        if isinstance(edit, WriteEdit):
            return ToolResult(f"Wrote {path}, with {len(new_lines):,} lines.")
        hunks = "".join(format_diff(old_files, new_files).partition("\n@@")[1:]) or " Nothing changed."
        return ToolResult(f"Edited {path}.{truncate_middle(hunks, MAX_EDIT_DIFF_CHARACTERS)}")

    def _run_command(self, arguments: RunCommandArguments) -> ToolResult:
        max_seconds = self._settings.command_seconds
        timeout = min(arguments.timeout_seconds or max_seconds, max_seconds)
        files = self.workspace.initial_files if arguments.without_edits else self.workspace.files
        result = self._run_in_container(files, arguments.command, arguments.stdin, timeout)
        self.workspace.set_scratch_files(result.scratch_files)
        lines = [result.output.rstrip("\n"), f"[{_describe_exit(result)} after {result.seconds:.2f} seconds]"]
        if result.dropped_names:
            lines.append(f"[Too large or too many to keep: {', '.join(result.dropped_names)[:300]}]")
        return ToolResult("\n".join(filter(None, lines)), is_error=result.exit_code != 0)

    def _run_in_container(
        self, files: Files, command: str | Sequence[str], stdin: str, timeout: float
    ) -> CommandResult:
        workspace = self.workspace
        request = CommandRequest(
            command, stdin, timeout, self.max_content_characters, self._import_roots, workspace.scratch_files
        )
        reply_timeout = workspace.side.experiment.limits.seconds
        return self._lanes.run_in_lane(lambda lane: run_command(lane, files, request, reply_timeout))


def _split_lines(text: str) -> tuple[str, ...]:
    return tuple(text.replace("\r\n", "\n").removesuffix("\n").split("\n")) if text else ()


def _describe_exit(result: CommandResult) -> str:
    if result.exit_code is None:
        return "Timed out"
    if result.exit_code == -signal.SIGKILL:
        return "Killed, probably for lack of memory,"
    return (
        f"Ended by signal {-result.exit_code}" if result.exit_code < 0 else f"Exit status {result.exit_code}"
    )
