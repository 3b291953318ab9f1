"""One confined container, and the control socket to its fork server."""

import contextlib
import math
import os
import select
import socket
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from docker.errors import APIError, NotFound
from docker.types import LogConfig, Mount, Ulimit

from .. import engine, package_data
from ..errors import ContainerLostError
from ..image.build import Image
from ..inside.runtime import frames
from .run_directory import OWNER_LABEL

NOBODY_USER = "65534:65534"
START_TIMEOUT_SECONDS = 120
CLEANUP_TIMEOUT_SECONDS = 30
THREAD_VARIABLE_PREFIXES = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "NUMBA", "RAYON")


@dataclass(frozen=True)
class ResourceLimits:
    memory: int
    cpus: float
    pids: int
    scratch: int


@dataclass(frozen=True)
class ContainerSpec:
    image: Image
    limits: ResourceLimits
    runtime: str | None
    program: str  # the module of ratchet.sandbox.inside whose main() runs each job
    preload: tuple[str, ...] = ()
    mounts: tuple[tuple[Path, str], ...] = ()  # always read-only
    sources: tuple[tuple[str, str], ...] = ()  # (path, text) of the modules to precompile


class JobReport(NamedTuple):
    exit_code: int | None = None  # None if the job was still running
    peak_memory_bytes: int = 0  # the sum of the peak resident sizes of the processes that were killed


class Container:
    """A container that runs until the last copy of `control`, in any process, is closed."""

    def __init__(self, container_id: str, control: socket.socket) -> None:
        self.container_id = container_id
        self.control = control
        control.settimeout(CLEANUP_TIMEOUT_SECONDS)

    @classmethod
    def start(cls, spec: ContainerSpec, run_directory: Path) -> "Container":
        with (
            tempfile.TemporaryDirectory(dir=run_directory) as socket_directory,
            _create_listener(socket_directory) as listener,
        ):
            with engine.translate_docker_errors():
                container_id = _create_container(spec, socket_directory, run_directory)
                try:
                    engine.get_client().start(container_id)
                except NotFound:
                    raise ContainerLostError("A container was removed as it started.") from None
            container = cls(container_id, _accept_connection(listener, container_id))
        container.control.settimeout(START_TIMEOUT_SECONDS)
        with contextlib.suppress(OSError):  # the next read detects the lost container
            frames.send_message(container.control, dict(spec.sources))
        container._read_control(len(frames.READY))
        container.control.settimeout(CLEANUP_TIMEOUT_SECONDS)
        return container

    @property
    def is_closed(self) -> bool:
        return self.control.fileno() < 0

    def start_job(self, channel: int, output: int) -> None:
        self._send_command(frames.START, [channel, output])

    def attach_turn_socket(self, descriptor: int) -> None:
        """Let the peer of the socket `descriptor` pause and resume the running job."""
        self._send_command(frames.ATTACH, [descriptor])

    def end_job(self, wait_for_exit: bool) -> JobReport:
        """Kill the job's processes and delete its files."""
        self._send_command(frames.WAIT_AND_END if wait_for_exit else frames.END, [])
        is_clean, has_exited, exit_code, peak_bytes = frames.REPORT.unpack(
            self._read_control(frames.REPORT.size)
        )
        if not is_clean:
            self.close()
        return JobReport(exit_code if has_exited else None, peak_bytes)

    def close(self) -> None:
        self.control.close()

    def _send_command(self, command: bytes, descriptors: list[int]) -> None:
        try:
            socket.send_fds(self.control, [command], descriptors)
        except OSError:
            raise self._discard_lost_container() from None

    def _read_control(self, size: int) -> bytes:
        with contextlib.suppress(OSError):
            if len(data := self.control.recv(size)) == size:
                return data
        raise self._discard_lost_container()

    def _discard_lost_container(self) -> ContainerLostError:
        self.close()
        with engine.translate_docker_errors(), contextlib.suppress(APIError):
            # It may be unresponsive but still running.
            engine.get_client().remove_container(self.container_id, force=True)
        return ContainerLostError(f"Container {self.container_id[:12]} ended or stopped answering.")


def build_environment(limits: ResourceLimits) -> dict[str, str]:
    threads = {f"{library}_NUM_THREADS": str(math.ceil(limits.cpus)) for library in THREAD_VARIABLE_PREFIXES}
    return {"HOME": "/tmp", "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", **threads}


def ran_out_of_memory(container_id: str, since: float) -> bool:
    """Return whether the container had an OOM kill after `since`. Reads events, which outlive the container."""
    with engine.translate_docker_errors():
        filters = {"container": container_id, "event": "oom"}
        events = engine.get_client().events(int(since), int(time.time()) + 1, filters, decode=True)
        return any(event["timeNano"] >= since * 1e9 for event in events)


def _create_listener(socket_directory: str) -> socket.socket:
    os.chmod(socket_directory, 0o755)
    listener = socket.socket(socket.AF_UNIX)
    descriptor = os.open(socket_directory, os.O_RDONLY)
    try:
        listener.bind(f"/proc/self/fd/{descriptor}/control")  # a socket path is limited to 107 bytes
    finally:
        os.close(descriptor)
    os.chmod(f"{socket_directory}/control", 0o666)
    listener.listen(1)
    return listener


def _accept_connection(listener: socket.socket, container_id: str) -> socket.socket:
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    for _ in range(START_TIMEOUT_SECONDS * 2):
        if poller.poll(500):
            return listener.accept()[0]
        with engine.translate_docker_errors():
            if not engine.get_client().containers(filters={"id": container_id}):
                break
    raise ContainerLostError(
        "A container ended before it answered. Check limits.memory, and that Docker and its runtime "
        f"can share sockets under {tempfile.gettempdir()} (TMPDIR selects another directory)."
    )


def _create_container(spec: ContainerSpec, socket_directory: str, run_directory: Path) -> str:
    client, limits = engine.get_client(), spec.limits
    tmpfs_options = f"rw,exec,nosuid,nodev,mode=1777,size={limits.scratch},nr_inodes=16384"
    mounts = [(Path(socket_directory), "/run/ratchet"), *spec.mounts]
    host_config = client.create_host_config(
        auto_remove=True,
        cap_drop=["ALL"],
        init=False,
        ipc_mode="private",
        log_config=LogConfig(type="none"),
        mem_limit=limits.memory,
        memswap_limit=limits.memory,
        mounts=[Mount(target, str(source), type="bind", read_only=True) for source, target in mounts],
        nano_cpus=round(limits.cpus * 1e9),
        network_mode="none",
        pids_limit=limits.pids,
        read_only=True,
        runtime=spec.runtime,
        security_opt=["no-new-privileges", f"seccomp={_read_seccomp_profile()}"],
        tmpfs={"/tmp": tmpfs_options, "/dev/shm": tmpfs_options, "/dev/mqueue": "ro,size=4k"},
        ulimits=[Ulimit(name="core", soft=0, hard=0), Ulimit(name="nofile", soft=1024, hard=1024)],
    )
    created = client.create_container(
        spec.image.id,
        # Not -I, which would ignore PYTHONHASHSEED: the order of a set must be the same in every lane.
        entrypoint=[spec.image.python, "-suB", "-m", "ratchet_inside.runtime.fork_server"],
        command=[spec.program, *spec.preload],
        environment=build_environment(limits),
        host_config=host_config,
        labels={OWNER_LABEL: run_directory.name},
        network_disabled=True,
        use_config_proxy=False,
        user=NOBODY_USER,
        working_dir="/",
    )
    return str(created["Id"])


@cache
def _read_seccomp_profile() -> str:
    return (package_data.IMAGES / "seccomp.json").read_text()
