"""Samples a whole batch on the device. Only token ids, and log-probabilities if asked for, go back to the host."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from evoke_dist.engine.scheduler.needs import SamplingParams


def sample(logits: Tensor, params: Sequence[SamplingParams]) -> list[tuple[int | None, float | None]]:
    """Returns a token and its log-probability for each row of [batch, vocabulary]. The token is None after NaNs."""
    # On a CPU, torch finds a maximum ten times faster than its index, so only the best group is searched for that.
    groups = logits.unflatten(1, (-1, math.gcd(logits.shape[1], 128)))
    best, group = groups.amax(dim=-1).max(dim=-1)
    tokens = group * groups.shape[2] + groups[range(len(logits)), group].argmax(dim=-1)
    for truncates in (False, True):  # only top-p pays for a sort
        if rows := [row for row, each in enumerate(params) if each.temperature and (each.top_p < 1) == truncates]:
            tokens[rows] = _draw(logits[rows], [params[row] for row in rows], truncates)
    logprobs = {}
    if rows := [row for row, each in enumerate(params) if each.wants_logprob]:
        chosen = logits[rows].float().log_softmax(dim=-1).gather(1, tokens[rows, None])
        logprobs = dict(zip(rows, chosen.flatten().tolist(), strict=True))
    ids = tokens.where(best.isfinite(), -1).tolist()
    return [(id if id >= 0 else None, logprobs.get(row)) for row, id in enumerate(ids)]


def _draw(logits: Tensor, params: Sequence[SamplingParams], truncates: bool) -> Tensor:
    """Inverts each row's cumulative distribution at its request's own random number."""
    settings = [(each.temperature, each.top_p, each.uniform) for each in params]
    temperature, top_p, uniform = torch.tensor(settings, dtype=torch.float64, device=logits.device).split(1, dim=1)
    logits, order = logits.sort(dim=-1, descending=True, stable=True) if truncates else (logits, None)
    cumulative = (logits.double() - logits.amax(dim=-1, keepdim=True)).div_(temperature).exp_().cumsum_(dim=-1)
    last = logits.shape[1] - 1
    kept = torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp_(max=last)
    drawn = torch.searchsorted(cumulative, uniform * cumulative.gather(1, kept), right=True).clamp_(max=last)
    return (drawn if order is None else order.gather(1, drawn))[:, 0]
