"""The processes that share one model, and how a tensor is divided among them."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

MOST_RANKS = 64
RANKS_KEY = "arc_ranks"  # under which the engine adds this process's `Ranks` to a model's config


class Ranks(Struct, frozen=True):
    """This process is number `index` of `count`."""

    index: int = 0
    count: int = 1
    joined: bool = False  # in a process group, whose collectives run even if it has one member

    def share(self, size: int) -> int:
        assert size % self.count == 0, f"{self.count} ranks do not divide {size}"
        return size // self.count

    def span(self, size: int) -> slice:
        return slice(self.index * self.share(size), (self.index + 1) * self.share(size))

    def dividing(self, size: int) -> "Ranks":
        """For what each rank can as well hold whole, if the ranks do not divide it."""
        return ALONE if size % self.count else self

    def at_most(self, count: int) -> "Ranks":
        """For something with only `count` pieces: where the ranks are more, neighbours hold the same."""
        return self if self.count <= count else Ranks(self.index * count // self.count, count, self.joined)


ALONE = Ranks()


class Cut(NamedTuple):
    """A rank holds its span of this axis of a stored tensor."""

    axis: int
    ranks: Ranks


def rank_counts(divides: Callable[[int], bool]) -> tuple[int, ...]:
    return (1, *filter(divides, range(2, MOST_RANKS + 1)))
