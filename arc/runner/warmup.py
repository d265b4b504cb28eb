"""Runs the heaviest steps once before serving, to compile every kernel and measure working memory.

All block tables point at page 0 meanwhile, so the cache needs no size yet. The results mean nothing.
"""

import time
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from arc.kernels.gemm import cublas
from arc.layers.linear import Linear
from arc.runner.logits import TokenMasks
from arc.runner.passes import Depths
from arc.runner.runner import Runner
from arc.runner.scoring import SCORE_BLOCK
from arc.types.request import MAX_TOP_LOGPROBS, Request, Sampling
from arc.types.step import Admission, Segment, Step

# GEMMs choose their tiles by the number of tokens.
CHUNK_SIZES = (32, 64, 128, 256, 384, 512, 1024, 2048)


@torch.inference_mode()
def warm_up(runner: Runner, step_tokens: int, depths: Depths, graph_tokens: int) -> int:
    """Returns the GPU bytes that steps need beyond the weights and the cache."""
    (rows, deepest), launch = heaviest(depths), partial(_launch, runner)
    launch(2, 1, costly=True)
    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    runner.passes.rehearse(deepest, rows)
    launch(max(1, graph_tokens - rows * (1 + deepest)), rows, deepest)
    graphs = torch.cuda.max_memory_allocated() - resident  # they keep a pool of their own
    for size, choices in depths.items():
        for drafts in choices:
            launch(0, size, drafts)
    for size in CHUNK_SIZES:
        if size <= step_tokens:
            launch(size, 0, costly=True)
    launch(step_tokens, rows, deepest, costly=True)
    # The allocator cannot always reuse a freed block for a tensor of another size.
    return int(1.25 * (torch.cuda.max_memory_allocated() - resident + graphs))


@torch.inference_mode()
def dry_run(runner: Runner, step_tokens: int, depths: Depths) -> None:
    """Runs the few steps that meet most kernels. More would slow a start that compiles nothing."""
    _launch(runner, 2, 1)
    for tokens in min(1024, step_tokens), min(128, step_tokens):
        _launch(runner, tokens, 0)
    for size in sorted(depths.keys() & {1, 32}):
        _launch(runner, 0, size, max(depths[size]))


def heaviest(depths: Depths) -> tuple[int, int]:
    """The rows and the drafts of the decode step with the most tokens."""
    steps = ((size, max(choices)) for size, choices in depths.items())
    return max(steps, key=lambda step: (step[0] * (1 + step[1]), step[0]))


def compare_with_cublas(model: torch.nn.Module, sizes: list[int], dtype: torch.dtype) -> None:
    """Finds out at which of these numbers of tokens cuBLAS may serve each of the model's projections."""
    for module in model.modules():
        if not isinstance(module, Linear) or module.role in ("expert", "head") or module.pieces:
            continue
        if module.method.may_use_cublas(module.matrix):
            cublas.compare(module.matrix, sizes, dtype, module.diagonal)


def time_steps(runner: Runner, depths: Depths) -> dict[int, dict[int, float]]:
    """By batch size, the seconds that a decode step takes at each depth. It must run before any request."""

    def seconds(size: int, drafts: int) -> float:
        step, masks = _step(runner, [], size, drafts)
        runner.launch(Step(admissions=step.admissions), masks).wait()
        step.admissions = []
        began = time.perf_counter()
        runner.launch(step, masks).wait()
        return time.perf_counter() - began

    max_seqs = runner.rows.padding
    runner.launch(*_step(runner, [1], 0, 0)).wait()  # a drafter may size itself by its first pass
    sizes = depths if runner.passes.graphs else {1, min(4, max_seqs), max_seqs}
    return {
        size: {drafts: min(seconds(size, drafts) for _ in range(2)) for drafts in depths[size]}
        for size in sizes
    }


def _launch(runner: Runner, tokens: int, decodes: int, drafts: int = 0, costly: bool = False) -> None:
    """Runs prompts of so many tokens in all, beside as many decoding rows as there is room for."""
    max_seqs, longest = runner.rows.padding, runner.limits.max_seq_len - 1
    chunks = [min(longest, tokens - start) for start in range(0, tokens, longest)][:max_seqs]
    runner.launch(*_step(runner, chunks, min(decodes, max_seqs - len(chunks)), drafts, costly)).wait()


def _step(
    runner: Runner, chunks: list[int], decodes: int, drafts: int, costly: bool = False
) -> tuple[Step, dict[str, TokenMasks]]:
    """A step of chunks of these sizes and decoding rows. `costly` asks for all that takes memory."""
    step, masks, words = Step(drafts=drafts), {}, -(-runner.limits.vocab_size // 32)
    for row, size in enumerate(chunks + [1 + drafts] * decodes):
        prefills = row < len(chunks)
        request = Request(id=str(row), prompt=[0] * size, max_tokens=1)
        if costly:
            sampling = Sampling(temperature=1, repetition_penalty=2, logit_bias={0: 1})
            request = replace(request, sampling=sampling, logprobs=MAX_TOP_LOGPROBS)
            masks[request.id] = np.full((1 if prefills else size, words), -1, np.int32)
        step.admissions.append(Admission(request, row, request.prompt, 0, size))
        scored = range(size - 1)[: 2 * SCORE_BLOCK if costly and prefills else 0]
        step.segments.append(
            Segment(request, row, 0, size, True, scored, "prefill" if prefills else "decode")
        )
    return step, masks
