"""The memory budget: what the weights and the cache take, for `arc doctor` and start-up alike."""

import math
from bisect import bisect_right
from collections.abc import Iterable

from arc.cache.stores import stores_for
from arc.cache.stores.base import CacheSettings, Store
from arc.config.machine import MachineConfig
from arc.models.spec import ModelSpec
from arc.system.cpu import host_memory_bytes
from arc.types.errors import ArcError

DEFAULT_MAX_SEQS = {"cuda": 256, "cpu": 16}
DEFAULT_MAX_STEP_TOKENS = {"cuda": 8192, "cpu": 512}
DEFAULT_GPU_MEMORY_FRACTION = 0.9
DEFAULT_CPU_CACHE_MB = 2048
MEGABYTE = 2**20
SNAPSHOTS_PER_PAGE_BYTE = 0.5  # the bytes of snapshots, beside each byte of pages
SNAPSHOTS_PER_ROW = 8  # at most
# Allowances, fitted to what start-up measured in docs/measurements. They never cause a refusal.
CUDA_BYTES = 3 * 2**29  # its context, its libraries and the graphs
BYTES_PER_LOGIT = 24  # with penalties, masks and logprobs
BYTES_PER_DRAFT_LOGIT = 8
MIN_LOGIT_ROWS = 128  # however few sequences run, a prompt's logprobs take as much as so many
ALLOCATOR_SLACK = 1.25


class Budget:
    """The sizes of one model, with one cache type, on one machine."""

    def __init__(self, machine: MachineConfig, spec: ModelSpec, settings: CacheSettings) -> None:
        self.machine, self.options, self.spec, self.settings = machine, machine.options, spec, settings
        self.stores = list(stores_for(spec.streams, settings).values())
        self.head_pages = max(store.head_pages for store in self.stores)
        # The total, not what is free, so that resolving again with the model loaded gives the same.
        self.memory_bytes = machine.gpu.memory_bytes if machine.gpu else host_memory_bytes()
        self.weight_bytes = spec.weight_bytes(settings.itemsize)

        lasting = [store for store in self.stores if store.stream.window is None]
        # Of each page that a long context adds: windowed streams count only if there are no others.
        self.page_bytes = page_bytes(lasting or self.stores)
        self.ring_bytes = sum(len(store.layers) * store.row_bytes for store in self.stores)  # of one row
        # Of one row: its recurrent state, and a snapshot of it.
        self.state_bytes = sum(len(store.layers) * store.state_bytes for store in self.stores)
        self.snapshot_bytes = sum(
            len(each.layers) * each.row_bytes for each in self.stores if each.state_bytes
        )
        self.chunk_multiple = math.lcm(*(store.chunk_multiple for store in self.stores))
        # What each of `max_seqs` takes from the pages that last: its rings, and its windowed pages.
        self.window_bytes = self.ring_bytes
        for store in self.stores:
            if lasting and store.stream.window:
                self.window_bytes += self._window_pages(store.stream.window) * page_bytes([store])

        self.max_seqs = self.options.max_seqs or self._default_max_seqs()
        self.max_seq_len = self.options.max_seq_len or spec.max_positions
        self.max_step_tokens = self.options.max_step_tokens or DEFAULT_MAX_STEP_TOKENS[machine.device]

        # Prefill gathers one layer's contexts into scratch, unquantised.
        self.context_tokens = self.max_seq_len + self.max_step_tokens + self.max_seqs  # in one step's chunks
        extra = max(store.extra_scratch(self.max_step_tokens, self.max_seqs) for store in self.stores)
        self.scratch_tokens = self.context_tokens + extra
        widest = max((stream.values_per_token for stream in spec.streams if stream.row == "heads"), default=0)
        self.scratch_bytes = self.scratch_tokens * widest * settings.itemsize
        # Each row has an int32 for each of its tokens, and one for each of its pages in each group.
        groups = len({stream.window for stream in spec.streams})
        self.table_bytes = (
            4 * (self.max_seqs + 1) * (self.max_seq_len + groups * self._pages_for(self.max_seq_len))
        )

    def _default_max_seqs(self) -> int:
        """The device's default, halved until windows leave most of the room to other pages."""
        count = DEFAULT_MAX_SEQS[self.machine.device]
        asked = self.options.pa_memory_mb
        room = asked * MEGABYTE if asked else self.memory_bytes - self.weight_bytes
        while self.machine.gpu and count > 1 and count * self.window_bytes > room / 4:
            count //= 2
        return count

    def cache_room(self, taken: int = 0, total: int | None = None) -> int:
        """The bytes that the cache may take, if all else takes `taken` of a GPU's `total`."""
        if self.options.pa_memory_mb or self.machine.gpu is None:
            return (self.options.pa_memory_mb or DEFAULT_CPU_CACHE_MB) * MEGABYTE
        fraction = self.options.pa_memory_fraction or DEFAULT_GPU_MEMORY_FRACTION
        return int(fraction * (total or self.memory_bytes)) - taken

    def pages_within(self, room: int, overshoot: int = 0) -> int:
        """The pages of the longest-lived group: as many as `--pa-context-len` asks for, or else as fit."""
        if self.options.pa_context_len:
            return self._pages_for(self.options.pa_context_len + overshoot)
        # Pages beyond every row's full context only serve the prefix cache, which a default CPU run forgoes.
        frugal = self.machine.gpu is None and not self.options.pa_memory_mb
        most = 2**31 - 1
        if frugal or all(stream.window for stream in self.spec.streams):
            most = self.max_seqs * self._pages_for(self.max_seq_len + 2 * self.settings.rollback)
        return bisect_right(range(most + 1), room, key=self.cache_bytes) - 1

    @property
    def fixed_bytes(self) -> int:
        """What is certain to be taken beside the cache."""
        return self.weight_bytes + self.scratch_bytes + self.table_bytes

    @property
    def working_bytes(self) -> int:
        """About what a GPU needs for the heaviest step. Start-up measures it instead."""
        activations = self.max_step_tokens * self.spec.activations * self.settings.itemsize
        rows, drafts = max(self.max_seqs, MIN_LOGIT_ROWS), self.max_seqs * self.settings.rollback
        logits = self.spec.vocab_size * (rows * BYTES_PER_LOGIT + drafts * BYTES_PER_DRAFT_LOGIT)
        return CUDA_BYTES + logits + int(ALLOCATOR_SLACK * (activations + self.spec.working_bytes))

    @property
    def pages(self) -> int:
        """About how many pages the cache will have."""
        return max(0, self.pages_within(self.cache_room(self.fixed_bytes + self.working_bytes)))

    @property
    def tokens(self) -> int:
        """About how many tokens the cache will hold."""
        return self.options.pa_context_len or max(0, self.pages - self.head_pages) * self.settings.page_size

    def size_cache(self, room: int, overshoot: int) -> tuple[int, int]:
        """The pages for the room that start-up measured, and the longest sequence that they hold."""
        if (pages := self.pages_within(room, overshoot)) <= self.head_pages:
            ring_bytes = self.max_seqs * self.ring_bytes
            rings = f", of which {ring_bytes // MEGABYTE} MB grow with --max-seqs" if ring_bytes else ""
            raise ArcError(
                f"the cache has {max(0, room) // MEGABYTE} MB but needs at least "
                f"{math.ceil(self.cache_bytes(self._pages_for(1)) / MEGABYTE)} MB{rings}; give it more with "
                "--pa-memory-mb or --pa-memory-fraction, or lower --max-seqs or --max-step-tokens"
            )
        held = (pages - self.head_pages) * self.settings.page_size - overshoot
        if self.options.max_seq_len and self.max_seq_len > held:
            raise ArcError(f"--max-seq-len is {self.max_seq_len}, but the cache holds only {held} tokens")
        return pages, min(self.max_seq_len, held)

    def group_pages(self, pages: int, window: int | None) -> int:
        """A group's pages. A windowed one never needs more than every row's window and one step's tokens."""
        if window is None or not self.machine.paged:
            return pages
        return min(pages, self.max_seqs * self._window_pages(window) + self._pages_for(self.max_step_tokens))

    def snapshots(self, pages: int) -> int:
        """How many snapshots a cache of so many pages keeps for prefix hits."""
        if not self.snapshot_bytes or not self.machine.paged or self.options.prefix_cache_n == 0:
            return 0
        fitting = int(SNAPSHOTS_PER_PAGE_BYTE * pages * self.page_bytes) // self.snapshot_bytes
        return self.options.prefix_cache_n or max(2, min(fitting, SNAPSHOTS_PER_ROW * self.max_seqs))

    def cache_bytes(self, pages: int) -> int:
        """The size of a cache whose longest-lived group has this many pages."""
        paged = sum(self.group_pages(pages, each.stream.window) * page_bytes([each]) for each in self.stores)
        return self.max_seqs * self.ring_bytes + self.snapshots(pages) * self.snapshot_bytes + paged

    def obstacle(self) -> str | None:
        """Why this is certain not to fit, or None."""
        options = self.options
        where = f"the {self.machine.gpu.name}" if self.machine.gpu else "this machine"
        memory = f"{where} has {gigabytes(self.memory_bytes)} of memory"
        weights = f"the weights take {gigabytes(self.weight_bytes)}"
        if self.weight_bytes >= self.memory_bytes:
            hint = "; --dtype bfloat16 would halve them" if self.settings.itemsize == 4 else ""
            return "; ".join([f"{weights}, and {memory}{hint}", *self.spec.notices])

        beside = self.scratch_bytes + self.table_bytes
        weights += f", prefill's scratch and the rows' tables take {gigabytes(beside)} (see --max-seq-len),"
        if options.pa_context_len:
            cache = self.cache_bytes(self._pages_for(options.pa_context_len))
        elif (cache := self.cache_room(self.fixed_bytes)) < self.cache_bytes(1):
            if cache <= 0:
                return f"{weights} and {memory}, which leaves no cache within --pa-memory-fraction"
            rings = self.max_seqs * self.ring_bytes
            windows = f" beside {gigabytes(rings)} of exact windows; lower --max-seqs" if rings else ""
            if self.state_bytes:
                states = f"{self.max_seqs} recurrent states and {self.snapshots(1)} snapshots"
                states += f", of {gigabytes(self.snapshot_bytes)} each"
                windows = f" beside {states}; lower --max-seqs or --prefix-cache-n"
            return f"a cache of {gigabytes(cache)} has no room for a page{windows}"
        if (options.pa_context_len or options.pa_memory_mb) and self.fixed_bytes + cache > self.memory_bytes:
            return f"{weights} and the cache asked for takes {gigabytes(cache)}, but {memory}"
        return None

    def shortfall(self) -> str | None:
        """A warning, if what is certain fits but would probably leave a GPU too little for its steps."""
        if self.machine.gpu is None or self.obstacle():
            return None
        asked = self.options.pa_context_len or self.options.pa_memory_mb
        cache = self.cache_bytes(
            max(0, self.pages_within(self.cache_room())) if asked else self._pages_for(1)
        )
        limit = self.memory_bytes if asked else self.cache_room()
        if self.fixed_bytes + self.working_bytes + cache <= limit:
            return None
        return (
            f"the weights and the cache fit, but probably not beside the {gigabytes(self.working_bytes)} "
            "that steps need: lower --max-step-tokens, --max-seqs or --max-seq-len, or take a larger GPU"
        )

    def crowding(self) -> str | None:
        """A warning, if the weights would fit but for what the GPU holds already."""
        gpu = self.machine.gpu
        if gpu is None or not gpu.free_bytes <= self.weight_bytes < gpu.memory_bytes:
            return None
        return (
            f"the weights take {gigabytes(self.weight_bytes)}, and only {gigabytes(gpu.free_bytes)} "
            "of the GPU is free: nvidia-smi shows what is using it"
        )

    def _pages_for(self, tokens: int) -> int:
        return self.head_pages + math.ceil(tokens / self.settings.page_size)

    def _window_pages(self, window: int) -> int:
        return self._pages_for(window + self.settings.rollback) + 2


def page_bytes(stores: Iterable[Store]) -> int:
    """What one page takes in all the layers of these stores."""
    return sum(len(store.layers) * store.page_bytes for store in stores)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
