"""How many drafts the next step should verify."""

from dataclasses import dataclass, field

PRIOR_ACCEPTANCE, PRIOR_TRIALS = 0.7, 2.0
# Evidence fades with every step, so a depth of zero is tried again after a few hundred.
MEMORY = 0.98
MARGIN = 1.03  # a depth must promise this much over none, since costs and acceptance are estimates


@dataclass
class Depth:
    """Chooses each step's depth. Without `step_seconds` it is always `most`."""

    most: int = 0
    # Measured at start-up on empty contexts: batch size -> the time of a step at each depth from 0.
    step_seconds: dict[int, list[float]] = field(default_factory=dict)
    # What one token of context adds to a pass of the model, and to one of the drafter.
    context_seconds: tuple[float, float] = (0.0, 0.0)
    _kept: float = 0.0
    _trials: float = 0.0

    @property
    def overshoot(self) -> int:
        """How far past its limit a row may be written: by the step that ends it, and the one in flight."""
        return 2 * self.most

    @property
    def acceptance(self) -> float:
        """The chance that a draft is kept, given that those before it were."""
        return (self._kept + PRIOR_ACCEPTANCE * PRIOR_TRIALS) / (self._trials + PRIOR_TRIALS)

    def observe(self, drafts: int, accepted: int) -> None:
        self._kept += accepted
        self._trials += min(accepted + 1, drafts)

    def choose(self, sequences: int, able: int, context_tokens: int) -> int:
        """The depth with the most tokens per second, when `able` of the sequences can accept drafts."""
        if not self.step_seconds:
            return self.most
        self._kept *= MEMORY
        self._trials *= MEMORY
        seconds = self.step_seconds[min(size for size in self.step_seconds if size >= sequences)]
        model, drafter = self.context_seconds

        def rate(depth: int) -> float:
            tokens = sequences + able * sum(self.acceptance**i for i in range(1, depth + 1))
            step = seconds[depth] + context_tokens * (model + depth * drafter)
            return tokens / step / (MARGIN if depth else 1)

        return max(range(self.most + 1), key=rate)
