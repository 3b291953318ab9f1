"""The runtime of one command: the image, the evaluator of each layer and their lane pools."""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.evaluation.lane_pool import BaseLanePool, LanePool
from ...kernel.experiment.cases import resolve_config_path
from ...kernel.git import snapshot
from ...kernel.git.repository import Repo
from ...sandbox import engine
from ...sandbox.cluster.remote import Cluster, connect_broker
from ...sandbox.docker.confinement import LimitsIgnoredError
from ...sandbox.docker.run_directory import create_run_directory
from ...sandbox.docker.worktree import Files
from ...sandbox.image import build
from ..common.message_callback import MessageCallback
from ..config.settings import Settings
from .layer_staging import stage_layers
from .policy_client import PolicyClient
from .project_requirements import ensure_image
from .task_evaluator import TaskEvaluator


@dataclass
class ExperimentRuntime:
    repo: Repo
    settings: Settings
    run_directory: Path
    primary: TaskEvaluator  # the solution's, or the policy's where nothing else is evolvable
    policy: TaskEvaluator
    owns_policy: bool  # False where the shipped search policy is used
    policy_client: PolicyClient
    prompts: TaskEvaluator | None = None  # only where they have a budget

    def get_evaluator(self, layer: str) -> TaskEvaluator:
        return next(
            (evaluator for evaluator in self.evaluators if evaluator.task.layer == layer), self.primary
        )

    @property
    def evaluators(self) -> list[TaskEvaluator]:
        return [*dict.fromkeys(filter(None, (self.primary, self.policy, self.prompts)))]

    @property
    def hidden_paths(self) -> list[Path]:
        """The paths to hide from a model that runs as a program on the host."""
        judge = self.settings.judge
        judge_directories = [
            judge.holdout_dir,
            judge.public_dir,
            *(d.path for d in self.settings.data if d.side == "judge"),
        ]
        return [
            self.repo.root,
            self.repo.common_dir.resolve(),
            self.run_directory,
            *filter(None, (resolve_config_path(self.repo.root, name) for name in judge_directories)),
        ]

    @property
    def all_lanes(self) -> list[BaseLanePool]:
        return [
            self.policy_client.lanes,
            *(lanes for evaluator in self.evaluators for lanes in evaluator.pools),
        ]

    def read_policy_files(self, commit: str) -> Files:
        return self.policy.read_files(commit) if self.owns_policy else self.policy.task.files

    def send_lanes(self, sock: socket.socket) -> None:
        for lanes in self.all_lanes:
            lanes.send_lanes(sock)

    def receive_lanes(self, sock: socket.socket) -> None:
        for lanes in self.all_lanes:
            lanes.receive_lanes(sock)

    def discard_lanes(self) -> None:
        for lanes in self.all_lanes:
            lanes.discard_lanes()


@contextmanager
def open_runtime(
    repo: Repo, settings: Settings, commit: str | None, on_message: MessageCallback
) -> Iterator[ExperimentRuntime]:
    """Stage `commit`, or the working tree if it is None. Everything is removed when the block exits."""
    check_docker_resources(settings)
    try:
        with (
            create_run_directory() as run_directory,
            connect_cluster(settings, run_directory, on_message) as cluster,
        ):
            repo.prune_worktrees()
            source = run_directory / "main" / "source"
            if commit:
                snapshot.export_commit(repo, commit, source)
            else:
                snapshot.copy_checkout(repo, source)
            image = ensure_image(settings, source, on_message)
            yield _build_runtime(repo, settings, run_directory, image, cluster, on_message)
    except LimitsIgnoredError as error:  # every lane checks its containers' limits as it starts them
        raise UsageError(str(error)) from None
    finally:
        repo.prune_worktrees()


def connect_cluster(
    settings: Settings, run_directory: Path, on_message: MessageCallback
) -> AbstractContextManager[Cluster | None]:
    """Connect to the experiment's cluster, if it has one."""
    if not settings.cluster:
        return nullcontext()
    return connect_broker(settings.cluster.address, settings.limits.cpus, run_directory, on_message)


def _build_runtime(
    repo: Repo,
    settings: Settings,
    run_directory: Path,
    image: build.Image,
    cluster: Cluster | None,
    on_message: MessageCallback,
) -> ExperimentRuntime:
    layers = stage_layers(settings, image, repo.root, run_directory)
    create_evaluator = partial(
        TaskEvaluator, settings=settings, repo=repo, owner=run_directory, cluster=cluster
    )
    policy = create_evaluator(layers.policy)
    main = create_evaluator(layers.solution, on_message=on_message) if layers.solution else policy
    prompts = create_evaluator(layers.prompts) if layers.prompts else None
    policy_spec = replace(policy.task.create_lane_spec(), judge=None, timeout_seconds=settings.limits.seconds)
    policy_client = PolicyClient(
        LanePool(policy.task, policy_spec, repo, run_directory, count=1, fresh=False)
    )
    return ExperimentRuntime(
        repo, settings, run_directory, main, policy, layers.owns_policy, policy_client, prompts
    )


def check_docker_resources(settings: Settings) -> None:
    with engine.translate_docker_errors():
        daemon_info = engine.get_client().info()
    if settings.limits.cpus > daemon_info["NCPU"] and not settings.cluster:
        raise UsageError(
            f"limits.cpus is {settings.limits.cpus:g}, and Docker has only {daemon_info['NCPU']} cores."
        )
    if settings.runtime and settings.runtime not in daemon_info["Runtimes"]:
        raise UsageError(
            f"runtime: Docker has no {settings.runtime}. It has: {', '.join(daemon_info['Runtimes'])}."
        )
