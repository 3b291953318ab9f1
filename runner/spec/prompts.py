"""The workflow's prompts. Each file in tasks/ is a template, and input sections are fenced as data."""

from collections.abc import Mapping
from pathlib import Path
from string import Template

from ..common.sensitive_files import remove_secret_files
from ..llm.file_selection import select_prompt_files
from ..llm.prompts import _REPLY_FORMAT, truncate_middle, wrap_in_fence
from ..llm.roles import load_role

MAX_SECTION_LENGTH = 60_000
EDIT_FORMAT = _REPLY_FORMAT.format(path="path/of/the/file")


def read_task_template(name: str) -> str:
    return Path(__file__).with_name("tasks").joinpath(f"{name}.md").read_text("utf-8").strip()


def build_prompt(
    template_name: str, role_name: str, sections: Mapping[str, str], code: str = "", **template_values: object
) -> str:
    """Join the role, the `sections` under their headings, `code`, and the task template."""
    task = Template(read_task_template(template_name))
    parts = [load_role(role_name)] if role_name else []
    parts += [
        f"# {title}\n\n{wrap_in_fence(truncate_middle(text, MAX_SECTION_LENGTH))}"
        for title, text in sections.items()
        if text
    ]
    return "\n\n".join(
        filter(None, [*parts, code, f"# Your task\n\n{task.substitute(template_values).strip()}"])
    )


def format_file_listing(files: Mapping[str, str], priority_paths: list[str], task_text: str = "") -> str:
    """Format `files` for a prompt: `priority_paths` first, then those most relevant to `task_text`."""
    files = remove_secret_files(files)
    if not files:
        return "# The project's files\n\nThere are none yet."
    shown_files = select_prompt_files(files, task_text, priority_paths=priority_paths)
    blocks = [f"{path}\n{wrap_in_fence(text)}" for path, text in shown_files.items()]
    if omitted_paths := [path for path in files if path not in shown_files]:
        blocks.append(
            f"These exist too, and are not shown: {truncate_middle(', '.join(omitted_paths), 4000)}"
        )
    return "\n\n".join(["# The project's files", *blocks])
