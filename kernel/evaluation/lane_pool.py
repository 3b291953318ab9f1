"""The pool of lanes for one task. Each lane serves one caller at a time."""

import secrets
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import LifoQueue
from typing import TypeVar

from ...sandbox.cluster.remote import Cluster, RemoteLane, RemoteLaneSpec
from ...sandbox.docker.lane import Lane, LaneSpec, LocalLane
from ...sandbox.docker.worktree import link_files
from ...sandbox.errors import ContainerLostError
from ...sandbox.inside.runtime import frames
from ..experiment.task import CandidateSide
from ..git.repository import WORKTREE_PREFIX, Repo

MAX_ATTEMPTS = 4

Result = TypeVar("Result")
PooledLane = LocalLane | RemoteLane


class BaseLanePool:
    """Creates lanes lazily, and exposes none. With `fresh`, containers are discarded after each use."""

    def __init__(
        self,
        task: CandidateSide,
        spec: LaneSpec,
        repo: Repo,
        run_directory: Path,
        *,
        count: int,
        sides: int = 1,
        fresh: bool,
        cluster: Cluster | None = None,
        visible: Sequence[str] | None = None,  # the fixed files of each worktree; by default `task.visible`
    ) -> None:
        self.lane_count, sides = count, sides + spec.has_reference
        self._spec, self._repo, self._run_directory = spec, repo, run_directory
        self._side_count, self._fresh, self._cluster = sides, fresh, cluster
        self._remote_spec = RemoteLaneSpec(
            spec, task.staging_directory / "source", task.visible if visible is None else visible, sides
        )
        self._idle_lanes: LifoQueue[PooledLane | None] = LifoQueue()
        self._refill_queue([])
        self.is_prestarted = False  # whether the containers were prestarted and have not been discarded since

    def _run_in_lane(self, operation: Callable[[Lane], Result]) -> Result:
        """Call the function with an idle lane.

        If a container is lost, retry in new containers, so that the loss does not affect a score.
        """
        lane = self._idle_lanes.get()
        try:
            lane = lane or self._create_lane()
            for _ in range(MAX_ATTEMPTS - 1):
                try:
                    return operation(lane)
                except ContainerLostError:
                    lane.discard_containers()
            return operation(lane)
        finally:
            if lane and self._fresh:
                lane.discard_containers()
                self.is_prestarted = False
            self._idle_lanes.put(lane)

    def prestart_containers(self) -> None:
        """Start every lane's containers before their first use."""
        self.is_prestarted = True
        lanes = self._acquire_all_lanes()
        try:
            lanes += [self._create_lane() for _ in range(self.lane_count - len(lanes))]
            with ThreadPoolExecutor(self.lane_count if self._cluster else 4) as pool:
                list(pool.map(lambda lane: lane.start(), lanes))
        finally:
            self._refill_queue(lanes)

    def discard_lanes(self) -> None:
        """Release the containers and the worktrees, which another process now owns."""
        for lane in self._acquire_all_lanes():
            if isinstance(lane, RemoteLane):
                lane.close()
            else:
                lane.discard_containers()
        self._refill_queue([])
        self.is_prestarted = False

    def send_lanes(self, sock: socket.socket) -> None:
        lanes = self._acquire_all_lanes()
        try:
            frames.send_message(sock, len(lanes))
            for lane in lanes:
                lane.send_to_process(sock)
        finally:
            self._refill_queue(lanes)

    def receive_lanes(self, sock: socket.socket) -> None:
        count, _ = frames.receive_message(sock)
        self._acquire_all_lanes()
        self._refill_queue([self._receive_lane(sock) for _ in range(count)])

    def _receive_lane(self, sock: socket.socket) -> PooledLane:
        if self._cluster:
            return RemoteLane.receive_from_process(sock, self._cluster, self._remote_spec)
        return LocalLane.receive_from_process(sock, self._spec, self._run_directory)

    def _create_lane(self) -> PooledLane:
        if self._cluster:
            return RemoteLane(self._cluster, self._remote_spec)
        directories = [
            self._run_directory / f"{WORKTREE_PREFIX}{secrets.token_hex(4)}" for _ in range(self._side_count)
        ]
        for directory in directories:
            self._repo.add_worktree(directory)
            link_files(self._remote_spec.source, self._remote_spec.visible_paths, directory)
        return LocalLane(self._spec, directories, self._run_directory)

    def _acquire_all_lanes(self) -> list[PooledLane]:
        return [lane for lane in [self._idle_lanes.get() for _ in range(self.lane_count)] if lane]

    def _refill_queue(self, lanes: Sequence[PooledLane]) -> None:
        for lane in [*[None] * (self.lane_count - len(lanes)), *lanes]:
            self._idle_lanes.put(lane)


class LanePool(BaseLanePool):
    """Passes its lanes to any caller. `Task` builds no lane specification that mounts the holdout."""

    def run_in_lane(self, operation: Callable[[Lane], Result]) -> Result:
        return self._run_in_lane(operation)
