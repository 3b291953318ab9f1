"""The tokens and the cost of a model call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0  # reasoning included
    usd: float | None = None  # None means an unknown price, not $0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


NOT_BILLED = Usage(0, 0, 0.0)
