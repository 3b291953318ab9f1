"""A task: one set of evolvable files and the fixed files that evaluate them, staged for the sandbox."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...sandbox.docker.container import ContainerSpec, ResourceLimits
from ...sandbox.docker.lane import LaneSpec
from ...sandbox.docker.worktree import Files, hash_directory, link_files, list_files
from ...sandbox.image.build import Image
from ..errors import UsageError
from ..git import snapshot
from ..git.repository import Repo
from ..names import ACCEPTANCE, CONFIG, STATE
from . import python_modules
from .cases import PUBLIC_MOUNT, Cases, resolve_config_path
from .config import Experiment
from .distribution_metadata import write_metadata_files
from .project_test_layout import find_protected_paths, get_suite_paths, is_under
from .write_boundary import BoundaryError, WriteBoundary, check_size_limits

ENTRY_ALIAS = "solution"  # the module name under which a judge can always import the entry
RESERVED_MODULES = (
    "numpy",
    "pytest",
    "_pytest",
    "pluggy",
)  # the standard library's module names are reserved too
POLL_TIMEOUT_SECONDS = 60
SPEEDUP_IMPORT = "import ratchet_inside.speedup.input_planner"  # the speedup judge runs it in both programs


@dataclass(frozen=True)
class Probe:
    """A function call that the contract gate makes. It must return a non-empty string."""

    module: str
    name: str
    arguments: Sequence[Any]


@dataclass(frozen=True)
class CandidateSide:
    """The files of a candidate's container, and its write boundary. It does not require a judge."""

    experiment: Experiment
    image: Image
    staging_directory: Path  # contains source/; for a Task also judge/, public/ and holdout/
    files: Files  # the evolvable files as they were staged
    fixed_paths: Sequence[str]  # every other file of source/
    visible: Sequence[str]
    boundary: WriteBoundary
    data: Sequence[tuple[str, Path]]
    project_tests: Sequence[str]  # the paths that pytest is given
    project_test_files: Sequence[str]  # the fixed files that the project tests' container mounts

    def read_evolvable_files(self, repo: Repo, commit: str) -> dict[str, str]:
        tree = repo.read_tree(commit)
        paths = [path for path in sorted(tree) if tree[path].is_file and self.boundary.allows_path(path)]
        return decode_text_files(sorted(repo.read_files(tree, paths)))

    def create_container_spec(self, program: str, preload: Sequence[str] = ()) -> ContainerSpec:
        """Return a container with the experiment's image and limits, and no mounts."""
        limits = self.experiment.limits
        caps = ResourceLimits(limits.memory, limits.cpus, limits.pids, limits.scratch)
        return ContainerSpec(self.image, caps, self.experiment.runtime, program, tuple(preload))

    def create_candidate_lane_spec(self, preload: Sequence[str] = ()) -> LaneSpec:
        """Return a lane that has only the candidate's container."""
        container = self.create_container_spec("candidate.candidate_job", preload)
        container = replace(container, mounts=self._get_data_mounts("candidate"))
        executable = frozenset(
            p for p in self.files if (self.staging_directory / "source" / p).stat().st_mode & 0o100
        )
        return LaneSpec(container, None, self.experiment.limits.seconds, executable)

    def _get_data_mounts(self, side: str) -> tuple[tuple[Path, str], ...]:
        return tuple((path, f"/data/{path.name}") for data_side, path in self.data if data_side == side)


@dataclass(frozen=True)
class Task(CandidateSide):
    """A candidate's side, with the judge, the cases and the acceptance tests that evaluate it."""

    layer: str  # the name under which the ledger records its candidates
    entry: str
    layout: python_modules.ModuleLayout
    local_modules: frozenset[str]  # the top-level modules that the repository itself provides
    proxied_modules: Sequence[str]  # the modules that the judge imports through the proxy
    alias: str  # a second name for the entry, so that `import solution` always works
    acceptance: Sequence[str]
    cases: Cases
    evaluation_fingerprint: str  # scores are comparable only if this hash is equal
    probes: Sequence[Probe]
    expects_tests: bool  # whether to warn if no test is enforced
    judge_uses_reference: bool  # if so, each lane has a container for `case.reference`
    judge_uses_timing: (
        bool  # if so, untimed calls are remembered, so that `timed` can detect a repeated input
    )

    @property
    def imports(self) -> Sequence[str] | None:
        """The modules that candidates may import, or None if the policy gate is disabled."""
        configured_imports = self.experiment.imports
        if configured_imports is None:
            return python_modules.get_default_imports(self.experiment.requirements)
        return None if configured_imports == ["any"] else [*configured_imports, "__future__"]

    def create_project_tests_spec(self) -> LaneSpec:
        """Return a lane without a judge. Its timeout applies to one poll of pytest, not to the whole suite."""
        spec = self.create_candidate_lane_spec()
        container = replace(spec.candidate, program="candidate.project_job")
        return replace(spec, candidate=container, timeout_seconds=POLL_TIMEOUT_SECONDS)

    def create_lane_spec(self) -> LaneSpec:
        """Return a lane whose judge has the public cases, and no holdout."""
        judge_file = self.experiment.judge.file

        def add_preloading(container: ContainerSpec, code: Files, tests: Iterable[str]) -> ContainerSpec:
            preload = python_modules.select_preloaded_modules(
                [*code.values(), *tests], self.local_modules | {*self.proxied_modules}
            )
            sources = python_modules.select_precompiled_sources(code, self.experiment.limits.memory)
            return replace(container, preload=preload, sources=sources)

        def read_sources(files: Iterable[Path]) -> Files:
            regular_files = (file for file in files if not file.is_symlink())
            return {
                str(file.relative_to(judge_directory)): file.read_text("utf-8", "replace")
                for file in regular_files
            }

        judge_directory = self.staging_directory / "judge"
        judge_sources = (
            [*(judge_directory / judge_file).parent.glob("*.py")]
            if "/" in judge_file
            else [judge_directory / judge_file]
        )
        test_sources = [*read_sources(judge_directory / path for path in self.acceptance).values()]
        test_sources += ["import ratchet_inside.judge.proxied_suite"] if self.acceptance else []
        mounts = [(judge_directory, "/work"), (self.staging_directory / "public", PUBLIC_MOUNT)]
        programs = {path: text for path, text in self.files.items() if not python_modules.is_test(path)}
        judge_container = self.create_container_spec("judge.judge_job")
        judge_container = replace(judge_container, mounts=(*mounts, *self._get_data_mounts("judge")))
        spec = self.create_candidate_lane_spec()
        return replace(
            spec,
            candidate=add_preloading(
                spec.candidate, programs, [SPEEDUP_IMPORT] * self.experiment.judge.is_speedup
            ),
            judge=add_preloading(judge_container, read_sources(judge_sources), test_sources),
            has_reference=self.judge_uses_reference,
        )


def stage_candidate_side(
    experiment: Experiment,
    image: Image,
    root: Path,
    staging_directory: Path,
    *,
    excluded_paths: Sequence[str] = (),
    has_project_tests: bool = False,
) -> CandidateSide:
    """Classify the files in the staging directory's `source/` as evolvable, visible or hidden.

    The paths that `experiment` configures for a judge are hidden, whether or not a judge exists. `excluded_paths`
    belong to another task, and are hidden too.
    """
    source, judge = staging_directory / "source", experiment.judge
    paths = list_files(source)
    data = _resolve_data_directories(experiment, root)
    holdout = _select_relative_paths(root, [resolve_config_path(root, judge.holdout_dir)])
    hidden = [CONFIG, STATE, ACCEPTANCE, "judge", posixpath.dirname(judge.file) or judge.file, *holdout]
    hidden += _select_relative_paths(
        root, [resolve_config_path(root, judge.public_dir), *(path for side, path in data if side == "judge")]
    )
    hidden += excluded_paths
    special_paths = snapshot.read_special_paths(source)
    # An encrypted file reaches a candidate, and so a model, only if `evolvable` names it without a glob.
    hidden += [path for path in special_paths.encrypted if path not in experiment.evolvable]
    suite_paths = get_suite_paths(experiment, source) if has_project_tests else []
    # Only a suite path at or below an `acceptance` path reveals it, and only to the suite's own container.
    revealed = [path for path in suite_paths if is_under(path, experiment.acceptance)]
    hidden_from_suite = [*hidden]
    hidden += experiment.acceptance
    protected = [*hidden, *find_protected_paths(experiment, suite_paths, source, paths)]
    protected += special_paths.submodules

    writable = WriteBoundary(experiment.evolvable, protected, ())
    evolvable_paths = [
        path for path in paths if writable.allows_path(path) and not (source / path).is_symlink()
    ]
    files = decode_text_files((path, (source / path).read_bytes()) for path in evolvable_paths)
    try:
        check_size_limits(files)
    except BoundaryError as error:
        raise UsageError(f"evolvable: {error}. Narrow `evolvable`, or split the file.") from None
    fixed = [path for path in paths if path not in files]
    if suite_paths or any("importlib" in text and "metadata" in text for text in files.values()):
        fixed += write_metadata_files(source, files.get(experiment.entry or "", ""))
    visible = [path for path in fixed if not is_under(path, hidden) and "/.git" not in f"/{path}"]
    suite_files = [
        path for path in fixed if is_under(path, revealed) and not is_under(path, hidden_from_suite)
    ]
    return CandidateSide(
        experiment=experiment,
        image=image,
        staging_directory=staging_directory,
        files=files,
        fixed_paths=fixed,
        visible=visible,
        boundary=WriteBoundary(experiment.evolvable, protected, fixed),
        data=data,
        project_tests=suite_paths,
        project_test_files=[*visible, *suite_files],
    )


def stage_task(
    layer: str,
    experiment: Experiment,
    image: Image,
    root: Path,
    staging_directory: Path,
    *,
    probes: Sequence[Probe] = (),
    excluded_paths: Sequence[str] = (),
    expects_tests: bool = False,
) -> Task:
    """Stage the candidate's side from the staging directory's `source/`, and then the judge's side next to it.

    Neither side gets `excluded_paths`. With `expects_tests`, the project's test suite is a gate.
    """
    source, judge = staging_directory / "source", experiment.judge
    paths = list_files(source)
    if judge.file not in paths or not judge.file.endswith(".py") or (source / judge.file).is_symlink():
        raise UsageError(f"judge.file: there is no Python file {judge.file}, or git does not track it.")
    decode_text_files(
        [(judge.file, (source / judge.file).read_bytes())]
    )  # raises UsageError if the file is not UTF-8
    side = stage_candidate_side(
        experiment,
        image,
        root,
        staging_directory,
        excluded_paths=excluded_paths,
        has_project_tests=expects_tests,
    )
    files, fixed, visible = side.files, side.fixed_paths, side.visible
    entry = _select_entry(experiment, files, visible)
    layout = python_modules.ModuleLayout.from_entry(entry, {*paths})
    local_modules = frozenset(layout.get_top_level_names([*files, *visible]))
    proxied = layout.get_top_level_names(
        [entry, *(path for path in files if not python_modules.is_test(path))]
    )
    alias = ENTRY_ALIAS if layout.entry and ENTRY_ALIAS not in local_modules else ""

    holdout = _select_relative_paths(root, [resolve_config_path(root, judge.holdout_dir)])
    judge_paths = [path for path in fixed if not is_under(path, [*holdout, *excluded_paths, CONFIG])]
    link_files(source, judge_paths, staging_directory / "judge")
    cases = Cases.copy_case_files(judge, root, staging_directory)
    tests = [path for path in fixed if is_under(path, experiment.acceptance) and python_modules.is_test(path)]
    for suite in {*experiment.acceptance} - {ACCEPTANCE}:
        if not any(is_under(path, [suite]) for path in tests):
            raise UsageError(f"acceptance: git tracks no test_*.py or *_test.py file at {suite}.")
    _reject_reserved_names(files, layout, [source / path for path in (judge.file, *tests)])
    judge_source = "\n".join(
        (source / path).read_text("utf-8", "replace")
        for path in judge_paths
        if path.endswith(".py") and is_under(path, [posixpath.dirname(judge.file) or judge.file])
        if not (source / path).is_symlink()
    )
    return Task(
        **vars(side),
        layer=layer,
        entry=entry,
        layout=layout,
        local_modules=local_modules,
        proxied_modules=sorted({*proxied, alias} - {"tests", ""}),
        alias=alias,
        acceptance=tests,
        cases=cases,
        evaluation_fingerprint=_compute_evaluation_fingerprint(
            experiment, image, staging_directory, side.data
        ),
        probes=probes,
        expects_tests=expects_tests,
        judge_uses_reference=bool(re.search(r"\.reference\b", judge_source)),
        judge_uses_timing=".timed" in judge_source,
    )


def decode_text_files(contents: Iterable[tuple[str, bytes]]) -> dict[str, str]:
    """Decode `contents` as UTF-8. Binary files that a glob matches are omitted, so they remain fixed files."""
    texts = {}
    for path, data in contents:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = "\0"
        if "\0" not in text:
            texts[path] = text
        elif path.endswith(".py"):
            raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8.")
    return texts


def _select_entry(experiment: Experiment, files: Files, visible: Sequence[str]) -> str:
    if not files:
        raise UsageError(
            f"evolvable: {', '.join(experiment.evolvable)} matches no text file that git tracks, "
            "outside the judge's directory, the cases, the acceptance tests and submodules. "
            "An encrypted file must be named without a glob."
        )
    if experiment.entry and experiment.entry not in {*files, *visible}:
        raise UsageError(f"entry: there is no file {experiment.entry} that the candidate can see.")
    globs = [WriteBoundary([glob], (), ()) for glob in experiment.evolvable]
    ordered_paths = [path for glob in globs for path in files if glob.allows_path(path)]
    return experiment.entry or min(ordered_paths, key=python_modules.is_test)


def _reject_reserved_names(
    files: Files, layout: python_modules.ModuleLayout, judge_files: Sequence[Path]
) -> None:
    """Reject reserved module names.

    They are never proxied, so a judge would silently score the library of that name.
    """
    reserved = {
        name
        for name in layout.get_top_level_names(files)
        if python_modules.is_standard_module(name) or name in RESERVED_MODULES
    }
    if not reserved:
        return
    sources = "\n".join(file.read_text("utf-8", "replace") for file in judge_files if not file.is_symlink())
    imported = {name.partition(".")[0] for name in python_modules.find_imports(sources)}
    if conflicts := sorted(reserved & {*imported, "numpy"}):  # the proxy itself uses NumPy
        path = next(path for path in files if conflicts[0] in layout.get_top_level_names([path]))
        raise UsageError(
            f"evolvable: {path} has the name of the library {conflicts[0]}, which is what the judge and the "
            "acceptance tests get under that name. Give your module another name."
        )


def _resolve_data_directories(experiment: Experiment, root: Path) -> list[tuple[str, Path]]:
    judge = experiment.judge
    directories: list[tuple[str, Path]] = [
        (data.side, resolve_config_path(root, data.path) or root) for data in experiment.data
    ]
    hidden_paths = [
        root / STATE,
        root / ".git",
        *(root / suite for suite in (ACCEPTANCE, *experiment.acceptance)),
        root / (posixpath.dirname(judge.file) or judge.file),
    ]
    hidden_paths += filter(
        None, (resolve_config_path(root, judge.public_dir), resolve_config_path(root, judge.holdout_dir))
    )
    hidden_paths += [path for side, path in directories if side == "judge"]
    for side, path in directories:
        if not path.is_dir():
            raise UsageError(f"data: {path} is not a directory.")
        if path.stat().st_mode & 0o005 != 0o005:
            raise UsageError(f"data: the container's user cannot read {path}. Run: chmod -R o+rX '{path}'")
        if side == "candidate" and any(
            p.is_relative_to(path) or path.is_relative_to(p) for p in hidden_paths
        ):
            raise UsageError(f"data: {path} would show the candidate what only the judge may see.")
        if sum(side == other_side and path.name == other.name for other_side, other in directories) > 1:
            raise UsageError(f"data: two directories would both be mounted at /data/{path.name}.")
    return directories


def _compute_evaluation_fingerprint(
    experiment: Experiment, image: Image, staging_directory: Path, data: Sequence[tuple[str, Path]]
) -> str:
    settings = experiment.model_dump(
        mode="json", exclude={"goal", "isolation"}, include={*Experiment.model_fields}
    )
    directory_hashes = [hash_directory(staging_directory / name) for name in ("judge", "public", "holdout")]
    # Hash only the metadata of data files, which may be too large to read at every start.
    stats = [(name, os.lstat(path / name)) for _, path in data for name in list_files(path)]
    file_metadata = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    return hashlib.sha256(
        json.dumps([settings, image.id, directory_hashes, file_metadata]).encode()
    ).hexdigest()[:16]


def _select_relative_paths(root: Path, directories: Iterable[Path | None]) -> list[str]:
    return [str(path.relative_to(root)) for path in directories if path and path.is_relative_to(root)]
