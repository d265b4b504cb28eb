"""AltUp and a layer's other small steps, as float32 kernels with a program per token.

Streams are [tokens, 4, hidden]. Every kernel loads its weights before it waits for its inputs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.plugins.kernels import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait, rms_norm

WARPS = 8


class Normed(NamedTuple):
    """A sublayer's output [tokens, hidden], and the weight of the norm that it is still to pass."""

    x: Tensor
    weight: Tensor

    def value(self, eps: float) -> Tensor:
        return rms_norm(self.x.float(), self.weight, eps)


class Router(NamedTuple):
    """Turns a token's state into coefficients, by way of four modalities."""

    norm: Tensor
    modalities: Tensor  # [4, hidden]
    coefficients: Tensor  # [16 or 4, 4]

    def route(self, x: Tensor, eps: float) -> Tensor:
        modalities = torch.tanh(rms_norm(x, self.norm, eps) / x.shape[1] @ self.modalities.float().T)
        return modalities @ self.coefficients.float().T


@triton.jit
def _load(Vectors: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return tl.load(Vectors + index * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _store(Vectors: tl.tensor, index: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, x.shape[1])[None, :]
    tl.store(Vectors + index * WIDTH + channel, x, channel < WIDTH)


@triton.jit
def _normalise(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _modalities(x: tl.tensor, router: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """Computes the modalities [4, 1], with a router [4, hidden] that already holds its norm's weight."""
    routed = tl.sum(_normalise(x, eps, WIDTH) * router, 1, keep_dims=True) / WIDTH
    return 2 * tl.sigmoid(2 * routed) - 1


def inject(streams: Tensor, added: Tensor) -> Tensor:
    """Adds a layer's per-layer input, which goes to every stream but the first."""
    return torch.cat([streams[:, :1].float(), streams[:, 1:] + added[:, None]], 1)


def match_norms_reference(streams: Tensor) -> Tensor:
    """Scales each token's other streams to the norm of its first."""
    norms = torch.linalg.vector_norm(streams, dim=2, keepdim=True, dtype=torch.float32)
    others = streams[:, 1:] * (norms[:, :1] / norms[:, 1:].clamp_min((1e-5 * streams.shape[2]) ** 0.5))
    return torch.cat([streams[:, :1], others.to(streams.dtype)], 1)


@triton.jit
def _match_norms(Streams: tl.tensor, Out: tl.tensor, WIDTH: tl.constexpr) -> None:
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, 4)[:, None]
    x = _load(Streams, 4 * token + stream, WIDTH)
    squares = tl.sum(x * x, 1, keep_dims=True)
    ratios = tl.sqrt(tl.sum(tl.where(stream == 0, squares, 0.0)) / tl.maximum(squares, 1e-5 * WIDTH))
    _store(Out, 4 * token + stream, tl.where(stream == 0, x, x * ratios), WIDTH)


@kernel_for(match_norms_reference)
def match_norms(streams: Tensor) -> Tensor:
    out = torch.empty_like(streams)
    _match_norms[(len(streams),)](streams, out, streams.shape[2], num_warps=WARPS)
    return out


def predict_reference(
    streams: Tensor, pending: Normed | None, router: Router, norm: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Finishes the layer before, and mixes the streams. Returns them, and the norm of the first."""
    x = inject(streams, pending.value(eps)) if pending else streams.float()
    x = x + router.route(x[:, 0], eps).unflatten(1, (4, 4)) @ x
    return x.to(streams.dtype), rms_norm(x[:, 0], norm, eps).to(streams.dtype)


@triton.jit
def _predict(
    Streams: tl.tensor, Pending: tl.tensor, PendingNorm: tl.tensor, RouterNorm: tl.tensor,
    Modalities: tl.tensor, Coefficients: tl.tensor, Norm: tl.tensor, Out: tl.tensor, Normed: tl.tensor,
    eps: float, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, 4)[:, None]
    router, norm = _load(Modalities, stream, WIDTH) * _load(RouterNorm, 0, WIDTH), _load(Norm, 0, WIDTH)
    if Pending is not None:
        pending_norm = _load(PendingNorm, 0, WIDTH)
    coefficients = tl.load(Coefficients + stream + 4 * tl.arange(0, 16)[None, :]).to(tl.float32)
    pdl_wait()
    pdl_launch_dependents()
    x, first = _load(Streams, 4 * token + stream, WIDTH), _load(Streams, 4 * token, WIDTH)
    if Pending is not None:
        x += tl.where(stream > 0, _normalise(_load(Pending, token, WIDTH), eps, WIDTH) * pending_norm, 0.0)
    mixing = tl.sum(coefficients * _modalities(first, router, eps, WIDTH), 0, keep_dims=True)
    for j in tl.static_range(4):
        shares = tl.sum(tl.where(tl.arange(0, 16)[None, :] == 4 * j + stream, mixing, 0.0), 1, keep_dims=True)
        mixed = tl.sum(x * (shares + (stream == j)), 0, keep_dims=True)
        _store(Out, 4 * token + j, mixed, WIDTH)
        if j == 0:
            _store(Normed, token, _normalise(mixed, eps, WIDTH) * norm, WIDTH)


@kernel_for(predict_reference)
def predict(
    streams: Tensor, pending: Normed | None, router: Router, norm: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    tokens, _, width = streams.shape
    out, normed = torch.empty_like(streams), streams.new_empty(tokens, width)
    _predict[(tokens,)](
        streams, *(pending or (None, None)), *router, norm, out, normed, eps, width,
        num_warps=WARPS, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out, normed


def join_reference(
    streams: Tensor, normed: Tensor, attended: Normed, laurel: Normed, norm: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Adds attention and LAuReL's low-rank residual to the first stream. Returns it, and its norm."""
    x = (attended.value(eps) + laurel.value(eps) + streams[:, 0] + normed) * 0.5**0.5
    return x.to(normed.dtype), rms_norm(x, norm, eps).to(normed.dtype)


@triton.jit
def _join(
    Streams: tl.tensor, Input: tl.tensor, Attended: tl.tensor, AttendedNorm: tl.tensor, Laurel: tl.tensor,
    LaurelNorm: tl.tensor, Norm: tl.tensor, Out: tl.tensor, Normed: tl.tensor, eps: float,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, norm = tl.program_id(0).to(tl.int64), _load(Norm, 0, WIDTH)
    attended_norm, laurel_norm = _load(AttendedNorm, 0, WIDTH), _load(LaurelNorm, 0, WIDTH)
    pdl_wait()
    pdl_launch_dependents()
    attended, laurel = _load(Attended, token, WIDTH), _load(Laurel, token, WIDTH)
    x = _load(Streams, 4 * token, WIDTH) + _load(Input, token, WIDTH)
    x += _normalise(attended, eps, WIDTH) * attended_norm
    x = (x + _normalise(laurel, eps, WIDTH) * laurel_norm) * 0.5**0.5
    _store(Out, token, x, WIDTH)
    _store(Normed, token, _normalise(x, eps, WIDTH) * norm, WIDTH)


@kernel_for(join_reference)
def join(
    streams: Tensor, normed: Tensor, attended: Normed, laurel: Normed, norm: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    outs = torch.empty_like(normed), torch.empty_like(normed)
    _join[(len(normed),)](
        streams, normed, *attended, *laurel, norm, *outs, eps, normed.shape[1],
        num_warps=WARPS, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return outs


def correct_reference(
    streams: Tensor, joined: Tensor, fed: Normed, router: Router, scale: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Moves every stream by its share of what the layer added. Returns them, and the first times `scale`."""
    y = joined + fed.value(eps)
    x = streams + (router.route(y, eps) + 1)[..., None] * (y - streams[:, 0])[:, None]
    return x.to(streams.dtype), (x[:, 0] * scale).to(streams.dtype)


@triton.jit
def _correct(
    Streams: tl.tensor, Joined: tl.tensor, Fed: tl.tensor, FedNorm: tl.tensor, RouterNorm: tl.tensor,
    Modalities: tl.tensor, Coefficients: tl.tensor, Scale: tl.tensor, Out: tl.tensor, Scaled: tl.tensor,
    eps: float, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, 4)[:, None]
    router = _load(Modalities, stream, WIDTH) * _load(RouterNorm, 0, WIDTH)
    fed_norm, scale = _load(FedNorm, 0, WIDTH), _load(Scale, 0, WIDTH)
    coefficients = tl.load(Coefficients + stream + 4 * tl.arange(0, 4)[None, :]).to(tl.float32)
    pdl_wait()
    pdl_launch_dependents()
    x, first = _load(Streams, 4 * token + stream, WIDTH), _load(Streams, 4 * token, WIDTH)
    y = _load(Joined, token, WIDTH) + _normalise(_load(Fed, token, WIDTH), eps, WIDTH) * fed_norm
    shares = tl.sum(coefficients * _modalities(y, router, eps, WIDTH), 0) + 1
    x += shares[:, None] * (y - first)
    _store(Out, 4 * token + stream, x, WIDTH)
    _store(Scaled, token, tl.sum(tl.where(stream == 0, x, 0.0), 0, keep_dims=True) * scale, WIDTH)


@kernel_for(correct_reference)
def correct(
    streams: Tensor, joined: Tensor, fed: Normed, router: Router, scale: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    outs = torch.empty_like(streams), torch.empty_like(joined)
    _correct[(len(joined),)](
        streams, joined, *fed, *router, scale, *outs, eps, joined.shape[1],
        num_warps=WARPS, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return outs
