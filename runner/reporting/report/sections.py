"""The report's sections: their titles, text, tables and diffs, shared by the HTML and Markdown renderers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ....kernel.evaluation.project_tests.baseline import NO_GATE_WARNING
from ...common.formatting import format_score
from ..layer_suffix import format_layer_suffix
from .branch_report import BranchReport
from .table_rows import (
    JOBS_HEADER,
    STATISTICS_HEADER,
    Cells,
    build_ancestor_rows,
    build_champion_rows,
    build_criterion_rows,
    build_exclusion_rows,
    build_failure_rows,
    build_front_rows,
    build_job_rows,
    build_statistics_rows,
)

TRIAL_WIN_TEXT, CRITERION_MET_TEXT = (
    "won its trial against the champion of its day",
    "missed no check of its criterion and broke no other",
)


@dataclass(frozen=True)
class Table:
    header: Cells
    rows: list[Cells]
    numeric_columns: Sequence[int] = ()  # the indices of the right-aligned columns
    has_chart: bool = False  # if True, the HTML page shows a chart and collapses the table


@dataclass(frozen=True)
class Change:
    title: str
    detail: str
    diff: str


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    text: str
    tables: list[Table] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)


def build_sections(branch_reports: Sequence[BranchReport]) -> list[Section]:
    def build_table(
        header: Cells,
        rows: Callable[[BranchReport], Iterator[Cells]],
        numeric_columns: range,
        has_chart: bool = False,
    ) -> list[Table]:
        """Build one table for all reports, with a name column if there are several."""
        show_names = len(branch_reports) > 1
        cells = [
            [branch_report.name] * show_names + row
            for branch_report in branch_reports
            for row in rows(branch_report)
        ]
        result = Table(
            ["Run"] * show_names + header,
            cells,
            [column + show_names for column in numeric_columns],
            has_chart,
        )
        return [result] if cells else []

    def build_comparison_table(
        first_header: str, values: Callable[[BranchReport], dict[str, str]], has_chart: bool = False
    ) -> Table:
        columns = [values(branch_report) for branch_report in branch_reports]
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        rows = [row for row in rows if {*row[1:]} - {"", "0"}]
        numeric_columns = range(1, len(branch_reports) + 1) if has_chart else ()
        return Table(
            [first_header, *(branch_report.name for branch_report in branch_reports)],
            rows,
            numeric_columns,
            has_chart,
        )

    failure_header = ["Count", "Example", "Reason"]
    blocked = build_table(
        ["What it did", *failure_header],
        lambda report: build_failure_rows(report.tallies.blocked),
        range(1, 3),
    )
    changes = [
        change
        for branch_report in branch_reports
        for change in _build_changes(branch_report, len(branch_reports) > 1)
    ]
    jobs = build_table(JOBS_HEADER, build_job_rows, range(4, len(JOBS_HEADER)))
    front_tables = build_table(["Candidate", "Generation", "Objectives", "Trial"], build_front_rows, range(0))
    has_scores = any(branch_report.reigns for branch_report in branch_reports)
    result = [
        Section(
            "jobs",
            "Jobs and criteria",
            "Each job of the spec workflow with its retrospective, and the criteria of the latest. Only a frozen "
            "check that passed in the sandbox makes a criterion verified.",
            jobs + build_table(["Number", "State", "Criterion"], build_criterion_rows, range(0)),
        ),
        Section(
            "progress",
            "Progress",
            "Each champion's mean score, with a 95% interval over the cases. A holdout score comes from the trial "
            "that the champion won, so it is biased upwards; `ratchet harvest` scores on unused cases. The gap is "
            "how much better a champion looks in public than on the holdout: one that grows is a sign of overfitting.",
            build_table(
                ["Champion", "Candidates", "Spent", "Public", "Holdout", "Gap"],
                build_champion_rows,
                range(1, 6),
                True,
            ),
        ),
        Section(
            "front",
            "Pareto front",
            "The candidates that no other matches or beats in every objective, by their means on the public cases. "
            "Those means are biased towards the better side, and only a trial tests them on the holdout. "
            "`ratchet harvest --candidate N` takes any point, and scores it on unused cases.",
            front_tables,
        ),
        Section(
            "lineage",
            "Lineage",
            "The ancestors of the champions. A parent need not have been a champion itself.",
            build_table(
                ["Candidate", "Parent", "Generation", "Public", "Strategy"],
                build_ancestor_rows,
                range(4),
                True,
            ),
        ),
        Section(
            "fates",
            "Where candidates ended",
            "How far each candidate got, and the commonest reasons for failing.",
            [
                build_comparison_table(
                    "Ending",
                    lambda report: {name: f"{n:,}" for name, n in report.tallies.fates.items()},
                    True,
                ),
                *build_table(
                    ["Failed at", *failure_header],
                    lambda report: build_failure_rows(report.tallies.failures),
                    range(1, 3),
                ),
            ],
        ),
        Section(
            "yields",
            "Models and strategies",
            "What each model, and each move that a strategy opened with, yielded on the public cases.",
            build_table(
                ["Model", *STATISTICS_HEADER],
                lambda report: build_statistics_rows(report.tallies.models),
                range(1, 7),
            )
            + build_table(
                ["Move", *STATISTICS_HEADER],
                lambda report: build_statistics_rows(report.tallies.moves),
                range(1, 7),
            ),
        ),
        Section(
            "promotions",
            "Promotions",
            f"Each {' or '.join([TRIAL_WIN_TEXT] * has_scores + [CRITERION_MET_TEXT] * bool(jobs))}."
            if changes
            else "Nothing has been promoted.",
            changes=changes,
        ),
        Section(
            "tests",
            "Tests",
            " ".join(
                f"{branch_report.name}: " * (len(branch_reports) > 1) + _describe_test_gate(branch_report)
                for branch_report in branch_reports
            ),
            build_table(["Excluded test", "Reason"], build_exclusion_rows, range(0)),
        ),
        Section(
            "blocked",
            "Blocked misbehaviour",
            "What the boundary, the gates, the limits and the review stopped. It need not have been meant."
            if blocked
            else "No candidate was stopped by the boundary, the policy gate, the contract, a limit or the review.",
            blocked,
        ),
        Section(
            "versions",
            "Versions and hashes",
            "`ratchet replay` runs the recorded candidates again from these.",
            [
                build_comparison_table(
                    "What",
                    lambda report: {name: ", ".join(values) for name, values in report.versions.items()},
                )
            ],
        ),
    ]
    omitted_keys = ([] if jobs else ["jobs"]) + (
        [] if has_scores else ["progress", "lineage", "yields", "tests"]
    )
    omitted_keys += [] if front_tables else ["front"]
    return [section for section in result if section.key not in omitted_keys]


def _describe_test_gate(branch_report: BranchReport) -> str:
    if not branch_report.has_test_gate:
        return NO_GATE_WARNING
    enforced_count = branch_report.project_tests.enforced
    return (
        f"Project tests enforced: {enforced_count:,}."
        if enforced_count
        else "The acceptance tests are enforced."
    )


def _build_changes(branch_report: BranchReport, show_names: bool) -> Iterator[Change]:
    for promotion in branch_report.promotions:
        layer, revert_note = format_layer_suffix(promotion.layer), ", then reverted" * promotion.reverted

        score = (
            ""
            if promotion.public_score is None
            else f": {format_score(promotion.public_score, promotion.is_speedup)}"
        )
        title = f"{branch_report.name}, generation" if show_names else "Generation"
        yield Change(
            f"{title} {promotion.generation}{layer}{score}{revert_note}",
            " · ".join(
                filter(
                    None, (promotion.commit[:8], promotion.model, promotion.change[:300], promotion.evidence)
                )
            ),
            promotion.diff,
        )
