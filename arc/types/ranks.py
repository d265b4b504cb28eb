"""The processes that share one model, and how a tensor is divided among them."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec import Struct

MOST_RANKS = 64


class Ranks(Struct, frozen=True):
    """This process is number `index` of `count`."""

    index: int = 0
    count: int = 1
    joined: bool = False  # in a process group, whose collectives run even if it has one member

    def share(self, size: int) -> int:
        """The length of each rank's part of `size`."""
        assert size % self.count == 0, f"{self.count} ranks do not divide {size}"
        return size // self.count

    def span(self, size: int) -> slice:
        return slice(self.index * self.share(size), (self.index + 1) * self.share(size))

    def dividing(self, size: int) -> "Ranks":
        """These ranks if they divide `size`; otherwise each stands alone, and holds it whole."""
        return ALONE if size % self.count else self

    def at_most(self, count: int) -> "Ranks":
        """The ranks that share `count` pieces: where there are more, neighbours hold the same piece."""
        return self if self.count <= count else Ranks(self.index * count // self.count, count, self.joined)


ALONE = Ranks()


class Cut(NamedTuple):
    """The axis along which ranks split a stored tensor. Each holds its own span."""

    axis: int
    ranks: Ranks
    sections: tuple[int, ...] = (1,)  # the relative lengths of tensors joined along it, each split by itself

    def spans(self, held: int) -> list[tuple[int, range]]:
        """For a share of this length: where each section's span starts in the whole, and its place here."""
        bounds = [held * end // sum(self.sections) for end in accumulate(self.sections, initial=0)]
        return [
            (start * self.ranks.count + (end - start) * self.ranks.index, range(start, end))
            for start, end in pairwise(bounds)
        ]


def rank_counts(divides: Callable[[int], bool]) -> tuple[int, ...]:
    return (1, *filter(divides, range(2, MOST_RANKS + 1)))
