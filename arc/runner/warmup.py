"""Runs the heaviest steps once before serving, to compile every kernel and measure working memory.

All block tables point at page 0 meanwhile, so the cache needs no size yet. The results mean nothing.
"""

import time

import numpy as np
import torch
from msgspec.structs import replace

from arc.runner.graphs import buckets
from arc.runner.logits import TokenMask
from arc.runner.runner import Runner
from arc.runner.scoring import SCORE_BLOCK
from arc.types.request import MAX_TOP_LOGPROBS, Request, Sampling
from arc.types.step import Admission, Segment, Step

# GEMMs choose their tiles by the number of tokens.
CHUNK_SIZES = (16, 32, 64, 128, 256, 384, 512, 1024, 2048)


@torch.inference_mode()
def warm_up(
    runner: Runner, step_tokens: int, page_size: int, depths: list[int], graph_chunks: list[int]
) -> int:
    """Returns the GPU bytes that steps need beyond the weights and the cache."""
    max_seqs, longest, deepest = runner.rows.padding, runner.limits.max_seq_len - 1, max(depths)
    # A chunk that follows both packed and exact history.
    history = max(0, min(3 * page_size, longest - 2))
    runner.launch(*_step(runner, [(history, min(2, longest))], 0, 0, costly=True)).wait()

    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    runner.forward(torch.full((max_seqs,), runner.rows.padding, device=runner.device), deepest)
    if graph_chunks:
        runner.launch(*_step(runner, [(0, graph_chunks[-1])], 0, 0)).wait()
    graphs = torch.cuda.max_memory_allocated() - resident  # they keep a pool of their own
    for drafts in depths:
        for size in buckets(max_seqs):
            runner.launch(*_step(runner, [], size, drafts)).wait()

    def prompts(tokens: int) -> list[tuple[int, int]]:
        return [(0, min(longest, tokens - start)) for start in range(0, tokens, longest)][:max_seqs]

    for size in (size for size in CHUNK_SIZES if size <= step_tokens):
        runner.launch(*_step(runner, prompts(size), 0, 0, costly=True)).wait()
    # Prompts that fill the token budget, with every other row decoding.
    fullest = prompts(step_tokens)
    runner.launch(*_step(runner, fullest, max_seqs - len(fullest), deepest, costly=True)).wait()
    # The allocator cannot always reuse a freed block for a tensor of another size.
    return int(1.25 * (torch.cuda.max_memory_allocated() - resident + graphs))


def time_steps(runner: Runner, depths: list[int]) -> dict[int, list[float]]:
    """By batch size, the seconds that a decode step takes at each depth. It must run before any request."""

    def seconds(size: int, drafts: int) -> float:
        step, masks = _step(runner, [], size, drafts)
        runner.launch(Step(admissions=step.admissions), masks).wait()
        step.admissions = []
        began = time.perf_counter()
        runner.launch(step, masks).wait()
        return time.perf_counter() - began

    max_seqs = runner.rows.padding
    runner.launch(*_step(runner, [(0, 1)], 0, 0)).wait()  # a drafter may size itself by its first pass
    sizes = buckets(max_seqs) if runner.graphs else {1, min(4, max_seqs), max_seqs}
    return {size: [min(seconds(size, drafts) for _ in range(2)) for drafts in depths] for size in sizes}


def _step(
    runner: Runner, chunks: list[tuple[int, int]], decodes: int, drafts: int, costly: bool = False
) -> tuple[Step, dict[str, TokenMask]]:
    """A step of (start, size) chunks and decoding rows. `costly` asks for all that needs memory."""
    step, masks = Step(drafts=drafts), {}
    for row, (start, size) in enumerate(chunks + [(0, 1 + drafts)] * decodes):
        prefills = row < len(chunks)
        request = Request(id=str(row), prompt=[0] * (start + size), max_tokens=1)
        if costly:
            sampling = Sampling(temperature=1, repetition_penalty=2, logit_bias={0: 1})
            request = replace(request, sampling=sampling, logprobs=MAX_TOP_LOGPROBS)
            masks[request.id] = np.full(-(-runner.limits.vocab_size // 32), -1, np.int32)
        step.admissions.append(Admission(request, row, request.prompt, 0))
        scored = range(start, start + size - 1)[: 2 * SCORE_BLOCK if costly and prefills else 0]
        step.segments.append(Segment(request, row, start, size, True, scored, decodes=not prefills))
    return step, masks
