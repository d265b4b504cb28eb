"""How many drafts the next step should verify."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import mul

PRIOR_ACCEPTANCE, PRIOR_TRIALS = 0.7, 2.0
# Evidence fades with every step, so a depth of zero is tried again after a few hundred.
MEMORY = 0.98
MARGIN = 1.03  # a depth must promise this much over none, since costs and acceptance are estimates
# Each depth costs start-up its own graphs, so a depth that adapts takes only these, and the greatest.
SHALLOW, DEEP = (0, 1, 2, 3), (5, 7, 11, 15)
DEEP_TOKENS = 1024  # the most in a step with a deep one; by then drafts cost as much as tokens do


@dataclass
class Tally:
    """Drafts that were kept, of those that were tried: a draft is tried if all before it were kept."""

    kept: float = 0.0
    trials: float = 0.0

    @property
    def rate(self) -> float:
        return (self.kept + PRIOR_ACCEPTANCE * PRIOR_TRIALS) / (self.trials + PRIOR_TRIALS)

    def fade(self) -> None:
        self.kept *= MEMORY
        self.trials *= MEMORY


@dataclass
class Depth:
    """Chooses each step's depth. Without `step_seconds` it is always `most`."""

    most: int = 0
    # Measured at start-up on empty contexts: batch size -> each depth that it may take -> a step's time.
    step_seconds: dict[int, dict[int, float]] = field(default_factory=dict)
    # What one token of context adds to a pass of the model, and to one of the drafter.
    context_seconds: tuple[float, float] = (0.0, 0.0)
    one_pass: bool = False  # the drafter makes one pass at any depth, and not one for each draft
    _seen: Tally = field(default_factory=Tally)
    _foreseen: Tally = field(default_factory=Tally)  # by the drafter's confidence
    _confidence: list[float] = field(default_factory=list)  # in each of the batch's latest drafts

    @property
    def overshoot(self) -> int:
        """How far past its limit a row may be written: by the step that ends it, and the one in flight."""
        return 2 * self.most

    def choices(self, sequences: int) -> list[int]:
        """The depths that a batch of this size may take, if the depth adapts."""
        deep = [depth for depth in (*DEEP, self.most) if sequences * (1 + depth) <= DEEP_TOKENS]
        return sorted({depth for depth in (*SHALLOW, *deep) if depth <= self.most})

    def observe(self, drafts: int, accepted: int) -> None:
        self._seen.kept += accepted
        self._seen.trials += min(accepted + 1, drafts)

    def foresee(self, survivors: Sequence[float]) -> None:
        """Takes how many sequences a step had, and then how many the drafter expected to keep each draft."""
        self._confidence = [kept / tried for tried, kept in pairwise(survivors) if tried]
        self._foreseen.kept += sum(survivors[1:])
        self._foreseen.trials += sum(survivors[:-1])

    def choose(self, sequences: int, context_tokens: int) -> int:
        """The depth with the most tokens per second."""
        if not self.step_seconds:
            return self.most
        self._seen.fade()
        self._foreseen.fade()
        seconds = self.step_seconds[min(size for size in self.step_seconds if size >= sequences)]
        model, drafter = self.context_seconds
        tokens = list(accumulate(accumulate(self._chances(), mul, initial=1.0)))  # of a sequence, by depth

        def rate(depth: int) -> float:
            passes = min(depth, 1) if self.one_pass else depth
            step = seconds[depth] + context_tokens * (model + passes * drafter)
            return tokens[depth] / step / (MARGIN if depth else 1)

        if not (depth := max(seconds, key=rate)):
            self._confidence = []  # none will come to replace it
        return depth

    def _chances(self) -> list[float]:
        """Each draft's chance to be kept, if it is tried.

        Confidence is trained for another rule of acceptance, so it is scaled by how it has lately fared.
        """
        acceptance = self._seen.rate
        foreseen = [min(1.0, each * acceptance / self._foreseen.rate) for each in self._confidence]
        return foreseen + [acceptance] * (self.most - len(foreseen))
