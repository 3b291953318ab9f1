"""Estimates how much of a model's context window a conversation has left."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..providers.catalog import Card
from ..providers.metered import BYTES_PER_TOKEN
from .transcript import TranscriptStep

# Output that the provider has not counted yet may be numbers or hashes, which take more tokens than prose.
UNCOUNTED_BYTES_PER_TOKEN = 2
MAX_REPLY_FRACTION = 0.25  # of the window, reserved for the next reply
WARNING_FRACTION = 0.1  # of the window; with less than this free, the next reply is the last


@dataclass(frozen=True)
class ContextWindow:
    card: Card
    prompt: str

    def count_free_tokens(self, steps: Sequence[TranscriptStep]) -> int:
        """Return the tokens that remain once `steps`, which is not empty, and one more reply are in the window."""
        last_step = steps[-1]
        new_bytes = _count_result_bytes(last_step)
        old_bytes = len(self.prompt.encode()) + sum(map(_count_result_bytes, steps)) - new_bytes
        # The byte count is a floor for servers that leave cached tokens out of their usage.
        used_tokens = (
            max(last_step.input_tokens, old_bytes // BYTES_PER_TOKEN)
            + (last_step.output_tokens if last_step.finish == "complete" else 0)
            + new_bytes // UNCOUNTED_BYTES_PER_TOKEN
        )
        reply_tokens = min(self.card.output_cap, int(MAX_REPLY_FRACTION * self.card.context_tokens))
        return self.card.context_tokens - reply_tokens - used_tokens

    def is_nearly_full(self, steps: Sequence[TranscriptStep]) -> bool:
        return bool(steps) and self.count_free_tokens(steps) < WARNING_FRACTION * self.card.context_tokens

    def count_free_bytes(self, steps: Sequence[TranscriptStep]) -> int:
        """Return how much tool output may be added. It leaves room for the notice and for truncated results."""
        margin_tokens = int(WARNING_FRACTION / 2 * self.card.context_tokens)
        return (self.count_free_tokens(steps) - margin_tokens) * UNCOUNTED_BYTES_PER_TOKEN


def _count_result_bytes(step: TranscriptStep) -> int:
    return sum(len(result.text.encode()) for result in step.results)
