"""Evaluates programs against one staged task: its gates, its baseline and its lane pools."""

from functools import lru_cache, partial
from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.evaluation.gates import GateRun, Gates
from ...kernel.evaluation.holdout import Holdout
from ...kernel.evaluation.lane_pool import BaseLanePool, LanePool
from ...kernel.evaluation.project_tests.baseline import BaselineStore
from ...kernel.evaluation.project_tests.suite import ProjectSuite
from ...kernel.experiment.write_boundary import BoundaryError
from ...kernel.file_trees import compute_file_changes
from ...kernel.git.repository import Repo
from ...kernel.names import CONFIG
from ...kernel.outcomes import ScreeningResult
from ...kernel.promotion.promote import USER_COMMIT_OPTIONS
from ...sandbox.cluster.remote import Cluster
from ...sandbox.docker.lane import Lane
from ...sandbox.docker.worktree import Files
from ..common.message_callback import MessageCallback, ignore_message
from ..config.settings import Settings
from .layer_staging import StagedLayer
from .workspace.secret_files import create_command_lanes, list_readable_paths


class TaskEvaluator:
    """One task's gates, and the lanes that they run in."""

    def __init__(
        self,
        layer: StagedLayer,
        settings: Settings,
        repo: Repo,
        owner: Path,
        cluster: Cluster | None = None,
        on_message: MessageCallback = ignore_message,
    ) -> None:
        task = layer.task
        self.layer, self.task, self.repo = layer, task, repo
        self.gates = Gates(task)
        fresh = settings.isolation == "fresh"
        count = settings.get_cluster_lane_count(cluster.capacity) if cluster else settings.lane_count
        pool = partial(LanePool, task, repo=repo, run_directory=owner, cluster=cluster)
        self.lanes = pool(task.create_lane_spec(), count=count, fresh=fresh)
        self.holdout = Holdout(self.gates, repo, owner, cluster)
        self.pools: list[BaseLanePool] = [self.lanes, self.holdout]
        self.command_lanes = self.lanes  # for an agent's commands
        if len(list_readable_paths(task)) < len(task.visible):
            self.command_lanes = create_command_lanes(task, settings, repo, owner, count, cluster)
            self.pools.append(self.command_lanes)
        if task.project_tests:
            spec, store = (
                task.create_project_tests_spec(),
                BaselineStore(repo.root, task.evaluation_fingerprint),
            )
            suite_lanes = pool(spec, count=count, fresh=True, visible=task.project_test_files)
            self.pools.append(suite_lanes)
            self.gates.project_suite = ProjectSuite(task, suite_lanes, store, on_message)
        self.has_baseline = False
        # A successor reads the promoted commit for its health check, and again for its population.
        self._read_commit = lru_cache(maxsize=2)(partial(task.read_evolvable_files, repo))

    def is_path_evaluated(self, path: str) -> bool:
        return self.layer.is_path_measured(path)

    def check_edit(self, parent: Files, files: Files) -> None:
        """Raise BoundaryError for a change that is forbidden, or that this layer's judge does not measure."""
        self.task.boundary.validate_changes(parent, files)
        if unmeasured_paths := [
            path for path in compute_file_changes(parent, files) if not self.is_path_evaluated(path)
        ]:
            raise BoundaryError(
                f"{unmeasured_paths[0]} must stay as it is: this generation does not measure it"
            )
        self.layer.check_unmeasured_code(parent, files)

    def merge_evaluated_files(self, champion: Files, files: Files) -> Files:
        """Return the files that a promotion would commit. They must not revert another layer's promotions."""
        unmeasured_files = {path: text for path, text in champion.items() if not self.is_path_evaluated(path)}
        return unmeasured_files | {path: text for path, text in files.items() if self.is_path_evaluated(path)}

    def verify_program(self, files: Files) -> ScreeningResult:
        """Before `measure_baseline`, the first `files` are the initial program of the project tests."""
        if self.gates.reference is None:
            self._set_reference(self.repo.resolve_commit(), files)
        if (suite := self.gates.project_suite) and not suite.initial_program:
            suite.measure_baseline(files, self._find_earlier_programs(self.repo.resolve_commit()))
        return self.lanes.run_in_lane(lambda lane: self.gates.verify_candidate(lane, files))

    def measure_baseline(self, champion: Files, commit: str) -> ScreeningResult:
        """Measure the baseline that candidates must match, and score the champion."""
        self._set_reference(commit, champion)
        if self.task.experiment.contract is None and (
            initial_program := self._read_initial_program(commit)
        ) not in (
            {},
            champion,
        ):
            # Helpers that earlier promotions added are no part of the contract.
            def record_signatures(lane: Lane) -> None:
                gate_run = GateRun(self.gates, lane, initial_program, 0)
                gate_run.run_gates(gate_run.check_contract)

            self.lanes.run_in_lane(record_signatures)
        if suite := self.gates.project_suite:
            suite.measure_baseline(
                self._read_initial_program(commit) or champion, self._find_earlier_programs(commit)
            )
        self.has_baseline = True
        screening = self.require_passing(champion)
        if suite:
            suite.on_message = ignore_message  # from here on, a run shows its own progress
        self.holdout.count_items(champion)
        return screening

    def require_passing(self, champion: Files) -> ScreeningResult:
        screening = self.verify_program(champion)
        if screening.failed_at:
            raise UsageError(
                f"The champion itself fails at {screening.failed_at}, so no candidate can be judged: "
                f"{screening.reason}\n`ratchet verify` shows the details."
            )
        return screening

    def read_files(self, commit: str) -> dict[str, str]:
        """`commit` must be an object id, because the result is cached."""
        return dict(self._read_commit(commit))

    def _set_reference(self, commit: str | None, default: Files) -> None:
        if self.task.judge_uses_reference:
            self.gates.reference = (self._read_initial_program(commit) if commit else None) or default

    def _find_earlier_programs(self, commit: str | None) -> list[Files]:
        """Return the evolvable files as a person last committed them, and as the experiment began."""
        if not commit:
            return []
        first_commit = self.repo.read_git_output(
            "log", "-1", "--format=%H", "--diff-filter=A", commit, "--", CONFIG
        )
        return [
            self._read_initial_program(commit),
            *([self.read_files(first_commit)] if first_commit else []),
        ]

    def _read_initial_program(self, commit: str) -> Files:
        """Return the evolvable files as a person last committed them."""
        last_manual_commit = self.repo.read_git_output(
            "rev-list", "-1", *USER_COMMIT_OPTIONS, commit, "--", *self.task.files
        )
        return self.read_files(last_manual_commit) if last_manual_commit else {}
