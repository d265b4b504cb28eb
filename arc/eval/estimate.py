"""A mean with its standard error."""

import math
import statistics
from collections.abc import Iterable

from msgspec import Struct


class Estimate(Struct, frozen=True):
    mean: float
    error: float | None  # None for a single sample

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Estimate":
        """The samples must be independent: whole windows or trials, never the tokens within one."""
        values = [float(sample) for sample in samples]
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        return cls(statistics.fmean(values), error)

    def show(self, digits: int, scale: float = 1, sign: str = "") -> str:
        error = "" if self.error is None else f" +- {self.error * scale:.{digits}f}"
        return f"{self.mean * scale:{sign}.{digits}f}{error}"
