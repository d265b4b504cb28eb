"""Which drafter the options ask for, and whether it can work with the model. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from arc.config.describe import describe, tailored
from arc.config.options import EngineOptions
from arc.models.spec import ModelSpec
from arc.plugins.family import Family
from arc.types.errors import UsageError
from arc.weights.checkpoint import Checkpoint

ADAPTIVE_DEPTH = 3
MAX_DEPTH = 16  # well within the smallest packed page, of which a step can fill only one


@dataclass(frozen=True, kw_only=True)
class Drafting:
    kind: Literal["ngram", "mtp", "model"]
    depth: int  # the most drafts in a step
    adaptive: bool
    spec: ModelSpec | None = None
    source: tuple[Family, Checkpoint] | None = None  # of a draft model, which every rank holds whole

    @property
    def lookback(self) -> int:
        """How many of a row's newest positions the drafter's cache may lack."""
        return {"ngram": 0, "model": 1, "mtp": self.depth + 1}[self.kind]

    @property
    def rollback(self) -> int:
        return self.depth + self.lookback

    def joined_to(self, spec: ModelSpec) -> ModelSpec:
        """The model's spec with the drafter's streams and weights, so that memory is planned for both."""
        if self.spec is None:
            return spec
        streams = tuple(replace(stream, drafter=True) for stream in self.spec.streams)
        weights = tuple(replace(part, read=0) for part in self.spec.weights)
        return replace(spec, streams=spec.streams + streams, weights=spec.weights + weights)


def choose_drafting(
    options: EngineOptions,
    checkpoint: Checkpoint,
    spec: ModelSpec,
) -> Drafting | None:
    if not options.speculates:
        return None
    depth, adaptive = options.mtp_depth or ADAPTIVE_DEPTH, options.mtp_depth is None
    if spec.max_rollback is not None and depth > spec.max_rollback:
        raise UsageError(
            f"--mtp-depth is {depth}, but this model can roll back at most {spec.max_rollback} tokens"
        )
    if depth > MAX_DEPTH:
        raise UsageError(f"--mtp-depth is {depth}; the most is {MAX_DEPTH}")
    if options.draft == "ngram":
        return Drafting(kind="ngram", depth=depth, adaptive=adaptive)
    if options.draft is None or options.draft == "mtp":
        if spec.mtp is None:
            raise UsageError(
                f"{options.model_id} has no MTP block to draft with; give --draft ngram or --draft MODEL"
            )
        return Drafting(kind="mtp", depth=depth, adaptive=adaptive, spec=spec.mtp)

    draft = Checkpoint.open(options.draft)
    family, draft_spec = describe(draft)
    if draft_spec.vocab_size != spec.vocab_size:
        raise UsageError(
            f"--draft {options.draft} has another vocabulary: "
            f"{draft_spec.vocab_size} tokens, not {spec.vocab_size}"
        )
    if not options.dummy_weights and _tokens_differ(checkpoint, draft):
        raise UsageError(f"--draft {options.draft} has another vocabulary: its tokenizer gives other ids")
    if any(stream.ring for stream in draft_spec.streams) or draft_spec.shares_streams:
        raise UsageError(
            f"--draft {options.draft} cannot be a draft model: it has rings or layers that share a cache"
        )
    return Drafting(
        kind="model", depth=depth, adaptive=adaptive, spec=draft_spec, source=(family, tailored(draft))
    )


def _tokens_differ(first: Checkpoint, second: Checkpoint) -> bool:
    import tokenizers

    paths = [checkpoint.file("tokenizer.json") for checkpoint in (first, second)]
    if not all(paths):
        return False
    ours, theirs = (
        tokenizers.Tokenizer.from_file(str(path)).get_vocab(with_added_tokens=False) for path in paths
    )
    return ours != theirs
