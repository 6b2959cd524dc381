"""Samples a whole batch on the device. Only token ids, and log-probabilities if asked for, go back to the host."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from evoke_dist.engine.scheduler.needs import Ranked, SamplingParams, Scoring


def sample(logits: Tensor, params: Sequence[SamplingParams]) -> list[tuple[int | None, float | None]]:
    """Returns a token and its log-probability for each row of [batch, vocabulary]. The token is None after NaNs."""
    adjusted = _adjusted(logits, params)
    # On a CPU, torch finds a maximum ten times faster than its index, so only the best group is searched for that.
    groups = adjusted.unflatten(1, (-1, math.gcd(logits.shape[1], 128)))
    best, group = groups.amax(dim=-1).max(dim=-1)
    tokens = group * groups.shape[2] + groups[range(len(logits)), group].argmax(dim=-1)
    for sorts in (False, True):
        if rows := [row for row, each in enumerate(params) if each.temperature and _needs_sorting(each) == sorts]:
            tokens[rows] = _draw(adjusted[rows], [params[row] for row in rows], sorts)
    logprobs = {}
    if rows := [row for row, each in enumerate(params) if each.wants_logprob]:
        chosen = logits[rows].float().log_softmax(dim=-1).gather(1, tokens[rows, None])
        logprobs = dict(zip(rows, chosen.flatten().tolist(), strict=True))
    ids = tokens.where(best.isfinite(), -1).tolist()
    return [(id if id >= 0 else None, logprobs.get(row)) for row, id in enumerate(ids)]


def likeliest(logits: Tensor, params: Sequence[SamplingParams]) -> list[Ranked]:
    """Each row's `top_logprobs` likeliest tokens."""
    found = [list[tuple[int, float]]() for _ in params]
    if rows := [row for row, each in enumerate(params) if each.top_logprobs]:
        most = max(each.top_logprobs for each in params)
        for row, ranked in zip(rows, _ranked(logits[rows].float().log_softmax(dim=-1), most), strict=True):
            found[row] += ranked[: params[row].top_logprobs]
    return list(found)


def score(logits: Tensor, scoring: Scoring) -> list[tuple[float, Ranked]]:
    """The log-probability of each following token, and the likeliest tokens in its place."""
    logprobs = logits[: len(scoring.following)].float().log_softmax(dim=-1)
    chosen = logprobs.gather(1, torch.tensor(scoring.following, dtype=torch.int64, device=logits.device)[:, None])
    return list(zip(chosen.flatten().tolist(), _ranked(logprobs, scoring.top_logprobs), strict=True))


def _ranked(logprobs: Tensor, count: int) -> list[Ranked]:
    values, ids = logprobs.topk(min(count, logprobs.shape[1]))
    return [list(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]


def _adjusted(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """The logits with each row's penalties, biases and grammar applied."""
    rows = [row for row, each in enumerate(params) if each.repeated is not None or each.bias or each.allowed]
    logits, device = logits.to(torch.float32, copy=True) if rows else logits, logits.device
    for row in rows:
        own, each = logits[row], params[row]
        if each.repeated is not None:
            seen = own[ids := torch.tensor(each.repeated, device=device)]
            own[ids] = torch.where(seen > 0, seen / each.repetition_penalty, seen * each.repetition_penalty)
        if each.bias:
            own[torch.tensor(list(each.bias), device=device)] += torch.tensor(list(each.bias.values()), device=device)
        if each.allowed:
            bits = np.unpackbits(~np.frombuffer(each.allowed, np.uint8), count=len(own), bitorder="little")
            own.masked_fill_(torch.from_numpy(bits.view(np.bool_)).to(device), -math.inf)
    return logits


def _needs_sorting(params: SamplingParams) -> bool:
    return params.top_p < 1 or params.top_k > 0 or params.typical_p < 1


def _draw(logits: Tensor, params: Sequence[SamplingParams], sorts: bool) -> Tensor:
    """Inverts each row's cumulative distribution at its request's own random number.

    As in vLLM, `min_p` applies first, then `top_k`, then `top_p`.
    """
    last = logits.shape[1] - 1
    settings = [(it.temperature, it.min_p, it.top_p, it.typical_p, it.uniform) for it in params]
    temperature, min_p, top_p, typical_p, uniform = logits.new_tensor(settings, dtype=torch.float64).split(1, dim=1)
    logits, order = logits.sort(dim=-1, descending=True, stable=True) if sorts else (logits, None)
    weights = (logits.double() - logits.amax(dim=-1, keepdim=True)).div_(temperature).exp_()  # the best has 1
    if any(each.min_p for each in params):
        weights *= weights >= min_p
    for row, each in enumerate(params):
        if 0 < each.top_k <= last:
            weights[row, each.top_k :] = 0
    cumulative = weights.cumsum(dim=-1)
    kept = torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp_(max=last)
    if rows := [row for row, each in enumerate(params) if each.typical_p < 1]:
        weights = weights[rows] * (torch.arange(last + 1, device=logits.device) <= kept[rows])
        cumulative[rows] = _typical(weights, typical_p[rows]).cumsum_(dim=-1)
    drawn = torch.searchsorted(cumulative, uniform * cumulative.gather(1, kept), right=True).clamp_(max=last)
    return (drawn if order is None else order.gather(1, drawn))[:, 0]


def _typical(weights: Tensor, mass: Tensor) -> Tensor:
    """Keeps the tokens whose surprisal is nearest to the entropy, until they have this much of the probability."""
    shares = weights / weights.sum(dim=-1, keepdim=True)
    order = (shares.log() + torch.special.entr(shares).sum(dim=-1, keepdim=True)).abs().argsort(dim=-1, stable=True)
    before = (ordered := shares.gather(1, order)).cumsum(dim=-1) - ordered
    return torch.zeros_like(shares).scatter_(1, order, ordered * ((before < mass) | (before == 0)))
