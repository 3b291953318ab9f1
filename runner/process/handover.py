"""What every controller inherits, and each side's part in the handover after a promotion."""

import socket
from dataclasses import dataclass

from ...kernel.evaluation.gates import GateRun
from ...kernel.file_trees import Files
from ...kernel.ledger import Ledger
from ...kernel.promotion import handshake
from ...kernel.promotion.handshake import HandshakeError
from ...kernel.promotion.lock import RunLock
from ...sandbox.docker.lane import Lane
from ..evolution.proposers.submission import PendingSubmission
from ..runtime.experiment_runtime import ExperimentRuntime
from ..runtime.policy_client import PolicyError
from .supervisor import SupervisorClient


@dataclass(frozen=True)
class RunContext:
    """The state that the launcher prepares and each controller inherits."""

    runtime: ExperimentRuntime
    branch: str
    lock: RunLock
    id: int
    random_seed: int
    deadline: float  # by time.monotonic
    submission: PendingSubmission | None = None  # if set, it is the run's only candidate


def hand_over(run: RunContext, supervisor: SupervisorClient, generation: int) -> None:
    """Return once a successor is active. If it raises, the successor is dead and has recorded nothing."""
    runtime = run.runtime
    runtime.policy_client.stop_job()
    sock, pid = supervisor.start_successor()
    try:
        with sock:
            timeout = runtime.settings.search.handshake_seconds
            handshake.hand_over(sock, pid, generation, timeout, runtime.send_lanes)
    except BaseException:
        supervisor.kill_successor(pid)
        run.lock.record_active_pid()
        raise
    finally:
        runtime.discard_lanes()


def take_over(run: RunContext, predecessor: socket.socket) -> bool:
    """Return whether this process now controls the run. If not, its predecessor has the reason."""
    try:
        with predecessor:
            handshake.take_over(
                predecessor, lambda sock: _load_promoted_commit(run, sock), run.lock.record_active_pid
            )
    except (HandshakeError, EOFError, OSError):
        return False
    return True


def _load_promoted_commit(run: RunContext, sock: socket.socket) -> int:
    """Check that the promoted program and search policy load in the sandbox, and return the generation."""
    runtime = run.runtime
    runtime.receive_lanes(sock)
    with Ledger(runtime.repo.root) as ledger:
        generation = ledger.open_branch(run.branch).generations.find_open_generation()
    if not generation or not generation.promoted_commit:
        raise HandshakeError("the successor found no promotion in the ledger")
    files = runtime.primary.read_files(generation.promoted_commit)
    try:
        runtime.policy_client.set_policy(runtime.read_policy_files(generation.promoted_commit), [])
        runtime.policy_client.validate_policy()
        error_message = runtime.primary.lanes.run_in_lane(lambda lane: _check_contract(runtime, lane, files))
    except PolicyError as error:
        error_message = str(error)
    if error_message:
        raise HandshakeError(f"the successor could not load the promoted commit: {error_message}")
    return generation.number


def _check_contract(runtime: ExperimentRuntime, lane: Lane, files: Files) -> str:
    gate_run = GateRun(runtime.primary.gates, lane, files, 0)
    return gate_run.run_gates(gate_run.check_contract).reason
