"""Renders the report as Markdown or as one HTML page. Text from a user, model or candidate is escaped."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ....kernel.errors import HostError
from ...common.formatting import escape_control_characters
from .branch_report import BranchReport
from .headline import build_headline_figures, describe_run
from .sections import Table, build_sections
from .table_rows import estimate_holdout_gap, format_champion_label

ASSET_DIRECTORY = Path(__file__).parent
# Inline Markdown syntax, and text that GitHub would autolink.
MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=/)|(?<=www)\.", re.IGNORECASE)
BLOCK_MARKER = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)](?= |$))")
# Unless an element has this ID, Plotly adds a style sheet for maps, which the content security policy blocks.
BUNDLED_STYLE = re.compile(r'getElementById\("([0-9a-f]{64})"\)')
DIFF_HEADERS = ("diff ", "index ", "--- a/", "+++ b/")
DIFF_LINES = {"+": "added", "-": "removed", "@": "hunk"}


def markdown(stories: Sequence[BranchReport]) -> str:
    return escape_control_characters("\n\n".join(_generate_markdown_blocks(stories))) + "\n"


def render_html(branch_reports: Sequence[BranchReport]) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"plain": escape_control_characters, "lines": _classify_diff_lines}
    style, scripts = (
        _read_text(ASSET_DIRECTORY / "page.css"),
        [_read_plotly_script(), _read_text(ASSET_DIRECTORY / "charts.js")],
    )
    # Plotly creates empty style elements, and fills them through the CSS object model.
    content_security_policy = (
        f"default-src 'none'; script-src {' '.join(map(_compute_csp_hash, scripts))}; "
        f"style-src {_compute_csp_hash(style)} {_compute_csp_hash('')}; base-uri 'none'; form-action 'none'"
    )
    return environment.from_string(_read_text(ASSET_DIRECTORY / "page.html")).render(
        policy=content_security_policy,
        style=style,
        scripts=scripts,
        suppressed_style_ids=BUNDLED_STYLE.findall(scripts[0]),
        reports=[
            (branch_report, describe_run(branch_report), build_headline_figures(branch_report))
            for branch_report in branch_reports
        ],
        sections=build_sections(branch_reports),
        charts=[_build_chart_data(branch_report) for branch_report in branch_reports],
    )


def escape_markdown(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", " ".join(escape_control_characters(text).split()))


def _format_paragraph(text: str) -> str:
    return BLOCK_MARKER.sub(r"\1\\\2", escape_markdown(text))


def _generate_markdown_blocks(branch_reports: Sequence[BranchReport]) -> Iterator[str]:
    yield "# Ratchet report"
    for branch_report in branch_reports:
        yield from (
            f"## {escape_markdown(branch_report.name)}",
            _format_paragraph(branch_report.goal),
            escape_markdown(describe_run(branch_report)),
        )
        yield "\n".join(
            f"- {escape_markdown(name)}: {value} ({note})"
            for name, value, note in build_headline_figures(branch_report)
        )
    for section in build_sections(branch_reports):
        yield from (f"## {section.title}", section.text)
        yield from (_format_table(table) for table in section.tables if table.rows)
        for change in section.changes:
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", change.diff))])
            yield from (f"### {escape_markdown(change.title)}", _format_paragraph(change.detail))
            yield f"{fence}diff\n{change.diff.rstrip()}\n{fence}"


def _format_table(table: Table) -> str:
    separator_row = [
        "---:" if column in table.numeric_columns else "---" for column in range(len(table.header))
    ]
    header, *rows = ([escape_markdown(cell) for cell in row] for row in (table.header, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, separator_row, *rows))


def _classify_diff_lines(diff: str) -> list[tuple[str, str]]:
    """Return each line of `diff` with its CSS class."""
    lines = escape_control_characters(diff).rstrip("\n").split("\n")
    return [
        ("file" if line.startswith(DIFF_HEADERS) else DIFF_LINES.get(line[:1], "same"), line)
        for line in lines
    ]


def _build_chart_data(branch_report: BranchReport) -> dict[str, Any]:
    gaps = [estimate_holdout_gap(branch_report, champion_record) for champion_record in branch_report.reigns]
    return {
        "name": branch_report.name,
        "direction": branch_report.direction,
        "is_speedup": branch_report.is_speedup,
        "priced": bool(branch_report.status.spent_usd),
        "cost": asdict(branch_report.cost),
        "reigns": [
            asdict(champion_record)
            | {"label": format_champion_label(champion_record), "gap": item and asdict(item)}
            for champion_record, item in zip(branch_report.reigns, gaps, strict=True)
        ],
        "lost": [
            {"generation": item.generation, "cost": asdict(item.cost), "score": evidence.challenger.mean}
            for item in branch_report.lost
            if (evidence := item.trial.evidence) and evidence.challenger
        ],
        "dots": branch_report.dots,
        "front": _build_front_data(branch_report),
        "lineage": [vars(ancestor) for ancestor in branch_report.lineage],
        "fates": list(branch_report.tallies.fates.items()),
    }


def _build_front_data(branch_report: BranchReport) -> dict[str, Any] | None:
    if not (front := branch_report.status.front):
        return None
    points = {point.candidate: point for point in filter(None, (*front.points, front.champion))}
    return {
        "objectives": list(front.objectives.items()),
        "points": [
            vars(point) | {"label": front.describe_point(point), "is_dominated": point not in front.points}
            for point in points.values()
        ],
        "dots": branch_report.objective_dots,
    }


def _read_plotly_script() -> str:
    """Read the plotly.js of the installed package, without the cost of importing the package."""
    if not (spec := find_spec("plotly")) or not spec.origin:
        raise HostError("The HTML report needs the plotly package. Install Ratchet again.")
    return _read_text(Path(spec.origin).parent / "package_data" / "plotly.min.js")


def _read_text(path: Path) -> str:
    return path.read_text("utf-8")


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
