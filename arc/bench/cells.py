"""What a cell is, how it is spelled, and the requests that it sends."""

import itertools
import re
import zlib
from typing import Literal

import numpy as np
from msgspec import Struct, structs

from arc.engine.status import CacheStatus
from arc.types.errors import UsageError
from arc.types.request import Request, Sampling

Mode = Literal["decode", "closed", "job", "agent", "trace"]

MODES = ("decode", "closed", "job")
AGENT = {"turns": 5, "added_tokens": 512}  # the defaults of the cell that has these fields
REGIMES = ("uniform", "spread")
DEFAULT_PROMPT_TOKENS = 144
SPREAD = (144, 24, 320, 64, 260, 40, 200, 96)  # scaled by prompt_tokens / DEFAULT_PROMPT_TOKENS
# One token comes from the prefill, one ends the warm-up, and the last ends the timed window.
MIN_DECODE_TOKENS = 4
FILL = 0  # in place of a prompt length: whatever fills the cache, which only a running engine knows
CLOSED_LOOP_ROUNDS = 2  # each client is replaced this often within the timed window


class Cell(Struct, frozen=True, kw_only=True):
    """One load. In a job or a trace, `batch` is the number of requests; a trace's lengths are its means."""

    mode: Mode = "decode"
    regime: str
    batch: int
    prompt_tokens: int
    max_tokens: int
    speed: float | None = None  # of a trace's replay
    turns: int | None = None  # of each of an agent cell's `batch` conversations
    added_tokens: int | None = None  # that each later turn adds to its history

    @property
    def label(self) -> str:
        """The cell's name in tables. For all but traces, it is also how `--cell` spells it."""
        if self.mode == "trace":
            return f"trace of {self.batch} at {self.speed:g}x"
        if self.mode == "agent":
            regime = "" if self.regime == "uniform" else f"{self.regime} "
            turns = f"turns={self.turns} add={self.added_tokens}"
            return f"agent {regime}B={self.batch} prompt={self.prompt_tokens} {turns} new={self.max_tokens}"
        mode = "" if self.mode == "decode" else f"{self.mode} "
        prompt = "fill" if self.prompt_tokens == FILL else self.prompt_tokens
        return f"{mode}{self.regime} B={self.batch} prompt={prompt} new={self.max_tokens}"

    def sized_for(self, cache: CacheStatus | None) -> "Cell":
        """Turns `prompt=fill` into the length that fills this cache."""
        if self.prompt_tokens != FILL:
            return self
        if cache is None:
            raise UsageError("prompt=fill needs the size of the cache, which only an Arc reports")
        # Of each sequence's share, one page is left for its sinks, and at least one for it to grow into.
        share = cache.tokens // cache.page_size // self.batch
        length = (share - 1) * cache.page_size - max(self.max_tokens, cache.page_size)
        return structs.replace(self, prompt_tokens=max(1, length))


class Grid(Struct, frozen=True, kw_only=True):
    """Values for each field of `Cell`, whose cross product is a list of cells. The last varies fastest."""

    mode: tuple[str, ...]
    prompt_tokens: tuple[int, ...]
    max_tokens: tuple[int, ...]
    regime: tuple[str, ...]
    batch: tuple[int, ...]
    turns: tuple[int | None, ...] = (None,)
    added_tokens: tuple[int | None, ...] = (None,)

    def cells(self) -> list[Cell]:
        if min(self.max_tokens) < MIN_DECODE_TOKENS and not set(self.mode) <= {"job", "agent"}:
            raise UsageError(f"a cell needs at least {MIN_DECODE_TOKENS} new tokens, to have a step to time")
        if FILL in self.prompt_tokens and set(self.regime) != {"uniform"}:
            raise UsageError("prompt=fill needs the uniform regime")
        if FILL in self.prompt_tokens and "agent" in self.mode:
            raise UsageError("prompt=fill leaves no room for an agent's later turns")
        axes = structs.asdict(self)
        return [Cell(**dict(zip(axes, point, strict=True))) for point in itertools.product(*axes.values())]

    def parse(self, text: str) -> list[Cell]:
        """The cells of a `--cell` value. Its mode and lengths default to this grid's."""
        counts = {"b": "batch", "prompt": "prompt_tokens", "new": "max_tokens"}
        counts |= {"turns": "turns", "add": "added_tokens"}
        given: dict[str, tuple[str | int, ...]] = {}
        for word in text.lower().split():
            key, _, value = word.partition("=")
            values: tuple[str | int, ...] = tuple(word.split(","))
            if word == "prompt=fill":
                field, values = "prompt_tokens", (FILL,)
            elif key in counts:
                field, values = counts[key], parse_counts(value, f"{key}=")
            elif set(values) <= set(REGIMES):
                field = "regime"
            elif set(values) <= {*MODES, "agent"}:
                field = "mode"
            else:
                raise UsageError(
                    f"the cell {text!r} has {word!r}; a cell is spelled like "
                    f"'spread B=32 prompt=8192 new=64', and may name a mode ({', '.join(MODES)}, agent)"
                )
            given[field] = given.get(field, ()) + values
        if "batch" not in given:
            raise UsageError(f"the cell {text!r} names no batch size, such as B=32")
        modes = set(given.get("mode", ()))
        if modes == {"agent"}:
            given = {field: (value,) for field, value in AGENT.items()} | given
        elif "agent" in modes or given.keys() & AGENT.keys():
            raise UsageError(
                f"in the cell {text!r}, agent must be the only mode: turns= and add= are its own"
            )
        return structs.replace(self, **{"regime": ("uniform",), **given}).cells()


def parse_counts(text: str, option: str) -> tuple[int, ...]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise UsageError(f"{option} takes whole numbers above 0, separated by commas, not {text!r}")
    return tuple(map(int, words))


class Arrival(Struct, frozen=True):
    seconds: float  # after the cell starts
    prompt_tokens: int
    max_tokens: int


def trace_cells(trace: list[Arrival], speeds: str) -> list[Cell]:
    words = [word.strip().removesuffix("x") for word in speeds.split(",")]
    if not all(re.fullmatch(r"\d*\.?\d+", word) and float(word) for word in words):
        raise UsageError(f"--speed takes numbers above 0, separated by commas, not {speeds!r}")
    cell = Cell(
        mode="trace",
        regime="trace",
        batch=len(trace),
        prompt_tokens=round(sum(row.prompt_tokens for row in trace) / len(trace)),
        max_tokens=round(sum(row.max_tokens for row in trace) / len(trace)),
    )
    return [structs.replace(cell, speed=float(word)) for word in words]


def arrivals(cell: Cell, trace: list[Arrival]) -> list[Arrival]:
    """Every request of a cell. A closed loop or an agent sends later ones as earlier ones finish."""
    if cell.speed is not None:
        return [structs.replace(row, seconds=row.seconds / cell.speed) for row in trace]
    # A closed loop keeps spares, to hold its load up while the last timed replacements start.
    count = cell.batch * (CLOSED_LOOP_ROUNDS + 2 if cell.mode == "closed" else 1)
    shape = SPREAD if cell.regime == "spread" else (DEFAULT_PROMPT_TOKENS,)
    lengths = [max(1, round(length * cell.prompt_tokens / DEFAULT_PROMPT_TOKENS)) for length in shape]
    growth = cell.max_tokens + (cell.added_tokens or 0)
    return [
        Arrival(0.0, lengths[i % cell.batch % len(lengths)] + turn * growth, cell.max_tokens)
        for turn in range(cell.turns or 1)
        for i in range(count)
    ]


class Measurement(Struct, frozen=True, kw_only=True):
    """One measurement of one cell."""

    arm: str
    cell: Cell
    repeat: int = 0
    trace: list[Arrival] = []
    sampling: Sampling = Sampling()
    adapters: tuple[str, ...] = ()  # the requests take these in turn
    warmup: float
    patience: float
    to_the_end: bool = False  # let a decode cell's requests finish, so that their tokens can be compared

    def requests(self, vocab_size: int, salt: str) -> list[Request]:
        """Random prompts that depend on the cell and the repeat alone, so every arm gets the same."""
        random = np.random.default_rng([zlib.crc32(self.cell.label.encode()), self.repeat])
        return [
            Request(
                id=f"{salt}-{index}",
                prompt=random.integers(vocab_size, size=arrival.prompt_tokens).tolist(),
                max_tokens=arrival.max_tokens,
                sampling=structs.replace(self.sampling, seed=index if self.sampling.temperature else None),
                ignore_eos=True,
                adapter=self.adapters[index % len(self.adapters)] if self.adapters else "",
                # A server that outlives a run would otherwise remember these prompts in the next.
                cache_salt=salt,
                cohort=salt if self.cell.mode == "decode" else None,
            )
            for index, arrival in enumerate(arrivals(self.cell, self.trace))
        ]
