"""`report`: renders one or more branches as HTML, as Markdown, or as a table of all candidates.

branch_report.py reads the ledger, headline.py and sections.py build the content, and pages.py renders it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ....kernel.errors import UsageError
from ...common.output_paths import prepare_output_path
from ..branch_history import BranchHistory, open_branch_history
from ..status import Status, read_full_status, read_public_status
from .branch_report import BranchReport, read_branch_report
from .holdout import HoldoutData, read_holdout_data
from .pages import markdown, render_html
from .rows import write_csv, write_jsonl

__all__ = ["Report", "Story", "html", "markdown", "render_public_markdown", "report"]

PAGE_RENDERERS = {".html": render_html, ".htm": render_html, ".md": markdown}
TABLE_WRITERS = {".csv": write_csv, ".jsonl": write_jsonl}


@dataclass(frozen=True)
class Report:
    output: Path | None
    stories: list[BranchReport]


def report(
    folders: str | Path | Sequence[str | Path],
    output: str | Path | None = None,
    *,
    branches: Sequence[str] = (),
    holdout: bool = True,
    say: Callable[[str], None] = lambda _: None,
) -> Report:
    """Build the report.

    The suffix of `output` selects the format. If `holdout` is False, trials show only verdicts.
    """
    output = None if output is None else Path(output)
    suffix = output.suffix.lower() if output else None
    if output and suffix not in {*PAGE_RENDERERS, *TABLE_WRITERS}:
        raise UsageError(f"{output} must end in .html, .md, .csv or .jsonl, which chooses the format.")
    with _open_histories([folders] if isinstance(folders, str | Path) else folders, branches) as histories:
        holdouts = {
            name: read_holdout_data(branch_history) if holdout else HoldoutData()
            for name, branch_history in histories.items()
        }
        branch_reports = [
            read_branch_report(
                branch_history, name, read_full_status(branch_history, latest=1), holdouts[name]
            )
            if holdout
            else _read_public_report(branch_history, name)
            for name, branch_history in histories.items()
        ]
        if output and suffix:
            if note := prepare_output_path(output, replace_tracked=True):
                say(note)
            with output.open("w", encoding="utf-8", errors="replace", newline="") as file:
                if suffix in PAGE_RENDERERS:
                    file.write(PAGE_RENDERERS[suffix](branch_reports))
                else:
                    TABLE_WRITERS[suffix](file, histories, holdouts)
    return Report(output and output.absolute(), branch_reports)


def render_public_markdown(directory: Path, branches: Sequence[str]) -> str:
    """Return the report as Markdown, without reading any holdout data."""
    with _open_histories([directory], branches) as histories:
        return markdown(
            [_read_public_report(branch_history, name) for name, branch_history in histories.items()]
        )


def _read_public_report(branch_history: BranchHistory, name: str) -> BranchReport:
    return read_branch_report(
        branch_history, name, Status.from_public(read_public_status(branch_history, latest=1)), HoldoutData()
    )


@contextmanager
def _open_histories(
    directories: Sequence[str | Path], branches: Sequence[str]
) -> Iterator[dict[str, BranchHistory]]:
    """Yield each branch by its display name, in a read transaction."""
    with ExitStack() as stack:
        histories = [
            stack.enter_context(open_branch_history(directory, branch))
            for directory in directories
            for branch in branches or (None,)
        ]
        for branch_history in histories:
            stack.enter_context(branch_history.ledger.transaction("DEFERRED"))
        yield _assign_display_names(histories)


def _assign_display_names(histories: Sequence[BranchHistory]) -> dict[str, BranchHistory]:
    """Key `histories` by the shortest naming scheme that makes all names unique."""
    roots, branches = (
        [branch_history.repo.root for branch_history in histories],
        [branch_history.branch for branch_history in histories],
    )
    directory_names = [root.name for root in roots]
    with_branch = [
        f"{directory} {branch}" for directory, branch in zip(directory_names, branches, strict=True)
    ]
    with_parent = [f"{root.parent.name}/{root.name}" for root in roots]
    numbered = [f"{name} ({number})" for number, name in enumerate(with_branch, 1)]
    names = next(
        names
        for names in (directory_names, branches, with_branch, with_parent, numbered)
        if len({*names}) == len(names)
    )
    return dict(zip(names, histories, strict=True))
