"""Compares sandboxed Ratchet with unsandboxed OpenEvolve: `python -m benchmarks.speed [ROW ...]`.

docs/explanation/measurements.md describes the method. `scale` takes 15 minutes, so it runs only when it is named.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import (
    RandomProgramServer,
    create_experiment,
    ensure_openevolve,
    make_program,
    run_openevolve,
)
from tests.support.experiments import Experiment

UNBEATABLE_SCORE = 2.0  # no reply beats this initial score, so a run does nothing but screening
TIMED_CLI_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("timed_cli.py"))]
TEST_SUFFIXES = {False: "", True: ", with an acceptance test"}

ROUND_TRIP_FILES = {
    "solution.py": """
        import gc, socket

        def add(a, b):
            return a + b

        def echo_messages(count):
            sock = next(value for value in gc.get_objects() if isinstance(value, socket.socket))
            sock.send(b"go")
            for _ in range(count):
                sock.send(sock.recv(65536))
    """,
    "judge/judge.py": """
        from statistics import median
        from timeit import timeit

        CALL_COUNT = 200

        def evaluate(candidate, case):
            client, add, echo_messages = candidate.__client__, candidate.add, candidate.echo_messages
            sock, bare_times, proxy_times = client.sock, [], []

            # While the candidate is in `echo_messages`, the proxy's socket is free for bare round trips.
            def time_round_trips_then_receive():
                del client.receive_frame
                sock.recv(2)
                bare_times.append(timeit(lambda: sock.send(bytes(32)) and sock.recv(32), number=CALL_COUNT))
                return client.receive_frame()

            for _ in range(101):
                client.receive_frame = time_round_trips_then_receive
                echo_messages(CALL_COUNT)
                proxy_times.append(timeit(lambda: add(1.5, 2), number=CALL_COUNT))
            return {"score": 0, "bare": median(bare_times) / CALL_COUNT, "proxied": median(proxy_times) / CALL_COUNT}
    """,
}


class SpeedBenchmark:
    def __init__(self, scratch_directory: Path, repeat_count: int) -> None:
        self._directories = (scratch_directory / str(index) for index in count())
        self._repeat_count = repeat_count

    def measure_end_to_end(self) -> None:
        def measure_ratchet(server: RandomProgramServer, has_tests: bool) -> float:
            experiment = create_experiment(next(self._directories), server, 2000, has_tests=has_tests)
            return 2000 / time_call(experiment.run_cli, "evolve")

        def measure_openevolve(
            server: RandomProgramServer, worker_count: int, candidate_count: int = 500
        ) -> float:
            seconds = time_call(
                run_openevolve, next(self._directories), server, candidate_count, worker_count
            )
            return candidate_count / seconds

        worker_count = find_best_worker_count(measure_openevolve)
        openevolve_rate = self._measure_median(
            partial(measure_openevolve, worker_count=worker_count, candidate_count=2000)
        )
        self._print_rates("2,000 candidates end to end", measure_ratchet, openevolve_rate, worker_count)

    def measure_screening(self) -> None:
        def measure_openevolve(server: RandomProgramServer, worker_count: int) -> float:
            run_openevolve(next(self._directories), server, 232, worker_count, UNBEATABLE_SCORE)
            return server.get_proposal_rate(16, 216)

        worker_count = find_best_worker_count(measure_openevolve)
        openevolve_rate = self._measure_median(partial(measure_openevolve, worker_count=worker_count))
        self._print_rates(
            "screening, the first 200", self._measure_screening_rate, openevolve_rate, worker_count
        )

    def measure_utilisation(self) -> None:
        with RandomProgramServer(median_latency=1.0) as server:
            experiment = create_experiment(next(self._directories), server, 800, search={"model_calls": 16})
            experiment.run_cli("evolve")
        [promotions] = experiment.execute_sql(
            "SELECT count(*) AS total FROM generations WHERE outcome = 'deployed'"
        )
        [screened] = experiment.execute_sql(
            "SELECT count(*) AS total FROM candidates WHERE stage = 'screened'"
        )
        start_time, end_time = server.proposal_times[0], server.proposal_times[-1]
        call_seconds = sum(
            max(min(call_end, end_time) - call_start, 0) for call_start, call_end in server.call_intervals
        )
        print(
            f"16 calls of 1 s: {call_seconds / (16 * (end_time - start_time)):.1%} utilisation, "
            f"through {promotions['total']} handshakes; "
            f"{len(server.proposal_times) - screened['total']} replies dropped"
        )

    def measure_proxy(self) -> None:
        times = Experiment(next(self._directories), ROUND_TRIP_FILES, imports="any").run_json("verify")[
            "metrics"
        ]
        print_row("a proxy call against a bare round trip", times["proxied"] * 1e6, times["bare"] * 1e6, "us")

    def measure_handshake(self) -> None:
        """Measure from the start of each promotion to the start of the next screening."""
        pauses = []
        for random_seed in range(self._repeat_count):
            with RandomProgramServer(random_seed=random_seed) as server:
                experiment = create_experiment(next(self._directories), server, 320, has_tests=False)
                log = experiment.run_cli("evolve", command=TIMED_CLI_COMMAND).stderr
            screening_times, promotion_times = (
                [
                    float(line.split()[2])
                    for line in log.splitlines()
                    if line.startswith(f"timestamp {event_name} ")
                ]
                for event_name in ("screen", "promote")
            )
            pauses += [
                min(timestamp for timestamp in screening_times if timestamp > start_time) - start_time
                for start_time in promotion_times
                if start_time < max(screening_times)
            ]
        [trial] = experiment.execute_sql("SELECT image FROM trials LIMIT 1")
        cold_start_ms = time_command_ms(
            ["docker", "run", "--rm", "--network=none", trial["image"], "python", "-c", "pass"]
        )
        print_row("a handshake against a cold container start", 1e3 * median(pauses), cold_start_ms, "ms")

    def measure_startup(self) -> None:
        with RandomProgramServer() as server:
            experiment = create_experiment(next(self._directories), server, 160)
            experiment.run_cli("evolve")
        openevolve_ms = time_command_ms([ensure_openevolve(), "--help"])
        for argument in ("--help", "status"):
            ratchet_ms = 1e3 * median(time_call(experiment.run_cli, argument) for _ in range(11))
            print_row(f"{argument} against OpenEvolve's --help", ratchet_ms, openevolve_ms, "ms")

    def measure_large_repository(self) -> None:
        evolvable_files = {f"app/part_{index}.py": make_program(index) for index in range(49)}
        fixed_files = {
            f"vendor/{index // 100}/module_{index}.py": f"VALUE = {index}\n" for index in range(4950)
        }
        measure_rate = partial(self._measure_screening_rate, has_tests=False)
        small_ms = 1e3 / self._measure_median(measure_rate)
        large_ms = 1e3 / self._measure_median(
            partial(measure_rate, files=evolvable_files | fixed_files, evolvable=["solution.py", "app"])
        )
        print_row("a candidate among 5,000 files (50 evolvable) against one", large_ms, small_ms, "ms")

    def measure_long_run(self) -> None:
        samples = []  # proposal count, descriptor count and resident bytes
        with (
            RandomProgramServer() as server,
            create_experiment(next(self._directories), server, 100_500).start_cli(
                "evolve", "--json"
            ) as process,
        ):
            for pipe in (process.stdout, process.stderr):
                os.set_blocking(pipe.fileno(), False)
            while process.poll() is None:
                with suppress(psutil.Error, ValueError):
                    controller = max(psutil.Process(process.pid).children(), key=psutil.Process.num_threads)
                    samples.append(
                        (len(server.proposal_times), controller.num_fds(), controller.memory_info().rss)
                    )
                process.stdout.buffer.read(), process.stderr.buffer.read()
                time.sleep(1)
        early_ms, late_ms = (
            1e3 / server.get_proposal_rate(index - 500, index + 500) for index in (1000, 99_900)
        )
        print_row("a candidate at 100,000 against at 1,000", late_ms, early_ms, "ms")
        for name, (first_index, last_index) in {"first": (500, 5000), "last": (95_000, 100_000)}.items():
            selected = (sample for sample in samples if first_index <= sample[0] <= last_index)
            _, descriptor_counts, resident_bytes = zip(*selected, strict=True)
            print(
                f"the {name} 5,000: {median(descriptor_counts):.0f} descriptors, {max(resident_bytes) >> 20} MB"
            )

    def _measure_screening_rate(self, server: RandomProgramServer, **config: object) -> float:
        """Return candidates per second from the generations' end times, since proposals run ahead of screening."""
        experiment = create_experiment(
            next(self._directories), server, 320, initial_score=UNBEATABLE_SCORE, **config
        )
        experiment.run_cli("evolve")
        end_times = [
            row["ended"] for row in experiment.execute_sql("SELECT ended FROM generations ORDER BY number")
        ]
        return 13 * 16 / (end_times[13] - end_times[0])

    def _print_rates(
        self, name: str, measure_rate: Callable[..., float], openevolve_rate: float, worker_count: int
    ) -> None:
        """Print Ratchet's rate against OpenEvolve's, without and with an acceptance test."""
        for has_tests, suffix in TEST_SUFFIXES.items():
            rate = self._measure_median(partial(measure_rate, has_tests=has_tests))
            print_row(f"{name}{suffix}", rate, openevolve_rate, f"/s, OpenEvolve's workers: {worker_count}")

    def _measure_median(self, measure_value: Callable[[RandomProgramServer], float]) -> float:
        values = []
        for random_seed in range(self._repeat_count):
            with RandomProgramServer(random_seed=random_seed) as server:
                values.append(measure_value(server))
        return median(values)


ROWS = {
    "end_to_end": SpeedBenchmark.measure_end_to_end,
    "screening": SpeedBenchmark.measure_screening,
    "busy": SpeedBenchmark.measure_utilisation,
    "proxy": SpeedBenchmark.measure_proxy,
    "handshake": SpeedBenchmark.measure_handshake,
    "startup": SpeedBenchmark.measure_startup,
    "repository": SpeedBenchmark.measure_large_repository,
    "scale": SpeedBenchmark.measure_long_run,
}
DEFAULT_ROWS = [name for name in ROWS if name != "scale"]


def find_best_worker_count(measure_rate: Callable[[RandomProgramServer, int], float]) -> int:
    def measure_with_new_server(worker_count: int) -> float:
        with RandomProgramServer() as server:
            return measure_rate(server, worker_count)

    return max((1, 2, 4), key=measure_with_new_server)


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.monotonic()
    function(*arguments)
    return time.monotonic() - start_time


def time_command_ms(command: list[str]) -> float:
    return 1e3 * median(
        time_call(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(7)
    )


def print_row(name: str, value: float, baseline: float, unit: str) -> None:
    print(f"{name}: {value / baseline:.2f}x ({value:.1f} against {baseline:.1f} {unit})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown_rows := [name for name in options.rows if name not in ROWS]:
        parser.error(f"unknown row {unknown_rows[0]}: the rows are {', '.join(ROWS)}")
    row_names = options.rows or DEFAULT_ROWS
    with tempfile.TemporaryDirectory() as directory:
        benchmark = SpeedBenchmark(Path(directory), options.repeats)
        # No row's time may include building the image or installing OpenEvolve.
        Experiment(Path(directory) / "image").run_cli("verify")
        if "end_to_end" in row_names:
            ensure_openevolve()
        for name in row_names:
            ROWS[name](benchmark)


if __name__ == "__main__":
    main()
