"""Runs the heaviest steps once before serving, to compile every kernel and measure working memory.

All page tables point at page 0 meanwhile, so the cache needs no size yet. The results mean nothing.
"""

import numpy as np
import torch
from msgspec.structs import replace

from arc.runner.graphs import buckets
from arc.runner.runner import Runner
from arc.types.request import MAX_TOP_LOGPROBS, Request, Sampling
from arc.types.step import Admission, Segment, Step


@torch.inference_mode()
def warm_up(runner: Runner, max_seqs: int, step_tokens: int, page_size: int) -> int:
    """Returns the GPU bytes that steps need beyond the weights and the cache."""
    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    runner.forward(torch.full((max_seqs,), runner.rows.padding, device=runner.device))
    graphs = torch.cuda.max_memory_allocated() - resident  # they keep a pool of their own

    longest = runner.limits.max_seq_len - 1
    for size in buckets(max_seqs):
        _run(runner, [(0, 1)] * size, costly=False)
    # Prompts that fill the token budget, with every other row decoding.
    size = min(step_tokens, longest)
    prompts = [(0, size)] * min(max_seqs, -(-step_tokens // size))
    _run(runner, prompts + [(0, 1)] * (max_seqs - len(prompts)), costly=True)
    # A chunk that follows both packed and exact history.
    history = max(0, min(3 * page_size, longest - 2))
    _run(runner, [(history, min(2, longest))], costly=True)
    # The allocator cannot always reuse a freed block for a tensor of another size.
    return int(1.25 * (torch.cuda.max_memory_allocated() - resident + graphs))


def _run(runner: Runner, spans: list[tuple[int, int]], costly: bool) -> None:
    """One step of (start, size) segments; `costly` asks for every feature that needs memory."""
    step, masks = Step(), {}
    for row, (start, size) in enumerate(spans):
        request = Request(id=str(row), prompt=[0] * (start + size), max_tokens=1)
        if costly:
            sampling = Sampling(temperature=1, repetition_penalty=2, logit_bias={0: 1})
            request = replace(request, sampling=sampling, logprobs=MAX_TOP_LOGPROBS)
            masks[request.id] = np.full(-(-runner.limits.vocab_size // 32), -1, np.int32)
        step.admissions.append(Admission(request, row, request.prompt, 0))
        scored = range(start, start + size - 1)[: 512 * costly]
        step.segments.append(Segment(request, row, start, size, True, scored))
    runner.launch(step, masks).wait()
