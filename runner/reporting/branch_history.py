"""Read-only access to one branch's history. It is safe to use during a run, and has few imports."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...kernel.errors import UsageError
from ...kernel.git.repository import Repo
from ...kernel.ledger import BranchLedger, Ledger, has_ledger
from ...kernel.ledger.branches import PublicBranchState
from ...kernel.ledger.public_history import PublicHistory
from ...kernel.names import CONFIG
from ...kernel.promotion.precheck import find_experiment
from ..evolution.comparison import Comparison


@dataclass
class BranchHistory:
    repo: Repo
    ledger: Ledger
    branch: str

    @cached_property
    def repositories(self) -> BranchLedger:
        return self.ledger.get_branch(self.branch)

    @property
    def history(self) -> PublicHistory:
        return self.repositories.public_history

    @cached_property
    def totals(self) -> PublicBranchState:
        return self.history.get_state()

    @property
    def seed_commit(self) -> str:
        return self.totals.seed_commit or ""

    @property
    def champion_commit(self) -> str:
        return self.totals.champion_commit or ""

    @cached_property
    def layer(self) -> str:
        """The evolution layer whose scores are reported for the branch."""
        return self.repositories.searches.get_primary_layer()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that were set explicitly for the latest run."""
        run = self.repositories.runs.find_run()
        return run.settings if run else {}

    @property
    def has_holdout_files(self) -> bool:
        return bool(self.settings.get("judge", {}).get("holdout_dir"))

    def has_speedup_scores(self, layer: str | None = None) -> bool:
        """Return whether the scores of `layer`, by default the reported one, are ratios of run times."""
        return self.settings.get("judge", {}).get("unit") == "speedup" and layer in (None, self.layer)

    def get_final_comparison(self) -> Comparison | None:
        """Return the recorded comparison with the initial program, unless the champion has changed since."""
        stored = self.repositories.state.get_full_state().final_comparison
        if not stored or stored["subject"]["champion_commit"] != self.totals.champion_commit:
            return None
        return Comparison.from_dict(stored["comparison"])

    def validate_generation_number(self, number: int) -> None:
        latest = self.history.list_generations(finished_only=False, limit=1)
        last = latest[0].number if latest else 0
        if not 1 <= number <= last:
            valid_range = f"Its generations are 1 to {last}." if last else "It has none yet."
            raise UsageError(f"{self.branch} has no generation {number}. {valid_range}")

    def read_diffs(self, commits: Iterable[str]) -> dict[str, str]:
        """Return the diff of each commit. Commits that are missing from the repository are omitted."""
        commit_lines = "".join(f"{commit}\n" for commit in commits).encode()
        output = self.repo.run_git("diff-tree", "--stdin", "--patch", "--no-renames", stdin=commit_lines)
        _, *parts = re.split(r"(?m)^([0-9a-f]{40,64})\n", output.decode(errors="replace"))
        return dict(zip(parts[::2], parts[1::2], strict=True))


def has_only_interviews(directory: Path) -> bool:
    """Return whether `directory` has a ledger but no git repository, as it does after an interview."""
    return has_ledger(directory) and not (directory / ".git").exists()


def find_project(directory: str | Path) -> Repo:
    """Find the experiment, or a repository that has spec jobs, which needs no ratchet.yaml."""
    directory = Path(directory)
    if has_only_interviews(directory):
        raise UsageError(f"Nothing has been built in {directory} yet. `ratchet status` lists its interviews.")
    repo = (
        Repo.find_enclosing(directory) if directory.is_dir() and not (directory / CONFIG).exists() else None
    )
    return repo if repo and has_ledger(repo.root) else find_experiment(directory)


@contextmanager
def open_branch_history(directory: str | Path, branch: str | None = None) -> Iterator[BranchHistory]:
    """Open the history of `branch`. The default is the only evolved branch, or else the checked-out branch."""
    repo = find_project(directory)
    no_runs_message = f"Nothing has been evolved in {repo.root} yet. `ratchet evolve` starts a run."
    if not (ledger := Ledger.open_existing(repo.root)):
        raise UsageError(no_runs_message)
    with ledger:
        if not (evolved_branches := ledger.summary.list_branches(evolved_only=True)):
            raise UsageError(no_runs_message)
        selected_branch = branch or (
            evolved_branches[0] if len(evolved_branches) == 1 else repo.get_current_branch()
        )
        if not selected_branch or selected_branch not in evolved_branches:
            raise UsageError(
                f"No run is recorded on {selected_branch or 'a detached HEAD'}. "
                f"Choose with --branch from: {', '.join(evolved_branches)}."
            )
        yield BranchHistory(repo, ledger, selected_branch)
