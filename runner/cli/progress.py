"""Progress output of `evolve`: one line per generation and, on a terminal, a live status line."""

import contextlib
import sys
import textwrap
import time
from typing import Any, Self

from ..common.formatting import escape_control_characters, format_score, format_spending
from ..reporting.layer_suffix import format_layer_suffix

MAX_REASON_LENGTH = 240
MAX_LOG_INTERVAL_SECONDS = 10.0  # when the output is not a terminal


class ProgressPrinter:
    def __init__(self, as_json: bool) -> None:
        self._stream = sys.stderr if as_json else sys.stdout
        self._state: dict[str, Any] = {"usd": 0.0, "upper_bound_usd": 0.0}
        self._start_time = self._last_print_time = time.monotonic()
        self._initial_candidate_count = 0
        self._live = None
        if self._stream.isatty():
            from rich.console import Console
            from rich.live import Live

            # The launcher forks, so the refresh thread and stream redirection are disabled.
            console = Console(file=self._stream, markup=False, highlight=False, emoji=False)
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with contextlib.suppress(OSError):  # the terminal may have been closed
                self._live.stop()

    def __call__(self, event: dict[str, Any]) -> None:
        self._state |= event
        match event["event"]:
            case "note":
                self._print_line(event["text"])
                return
            case "start":
                self._start_time, self._initial_candidate_count = time.monotonic(), event["candidates"]
                verb = (
                    f"Resuming after generation {event['generation']}" if event["generation"] else "Evolving"
                )
                self._print_line(
                    f"{verb} on {event['branch']}, random seed {event['seed']}. "
                    f"The champion {'is' if self._is_speedup else 'scores'} {self._format_score()}."
                )
            case "generation":
                self._print_generation(event)
            case _ if not self._live and time.monotonic() > self._last_print_time + MAX_LOG_INTERVAL_SECONDS:
                self._print_line(self._format_status_line())
        if self._live:
            self._live.update(self._format_status_line(), refresh=True)

    @property
    def _is_speedup(self) -> bool:
        return self._state.get("unit") == "speedup"

    def _format_score(self) -> str:
        return format_score(self._state["score"], self._is_speedup)

    def _print_generation(self, event: dict[str, Any]) -> None:
        outcome = event["outcome"] + format_layer_suffix(event["layer"])

        outcome += f" {event['commit'][:8]} by PID {event['pid']}" if event["commit"] else ""
        reason = textwrap.shorten(event["reason"], MAX_REASON_LENGTH, placeholder=" ...")
        start = f"generation {event['generation']}" if self._live else self._format_status_line()
        self._print_line(
            f"{start} | {outcome}: {reason}", "green" if event["outcome"] == "deployed" else None
        )

    def _format_status_line(self) -> str:
        state = self._state
        rate = (state["candidates"] - self._initial_candidate_count) / max(
            time.monotonic() - self._start_time, 0.001
        )
        return (
            f"generation {state['generation']}/{state['generations']} | {rate:.1f} candidates/s | "
            f"champion {self._format_score()} | "
            f"spent {format_spending(state['usd'], state['upper_bound_usd'])}"
        )

    def _print_line(self, text: str, style: str | None = None) -> None:
        self._last_print_time = time.monotonic()
        if self._live:
            self._live.console.print(escape_control_characters(text), style=style)
        else:
            print(escape_control_characters(text), file=self._stream, flush=True)
