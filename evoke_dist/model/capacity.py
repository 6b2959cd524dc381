"""Estimates the size of each tier and the network bandwidth that a workload needs, from a model's architecture."""

from dataclasses import dataclass

import torch

from evoke_client.api.requests import CODECS
from evoke_dist.blocks.format import HEADER_BYTES
from evoke_dist.model.architecture import Shape
from evoke_dist.model.cache_layout import STATES_PER_REQUEST

_BLOCK_TOKENS = 48  # the mean block length in prose
_LOG_BYTES_PER_TOKEN = 26  # the token's id and text, plus its share of a block's key and embedding
_SUMMARY_BYTES_PER_TOKEN = 60


@dataclass(frozen=True)
class Workload:
    context_tokens: int
    sessions: int
    budget_tokens: int
    active_sessions: int
    codec: str
    replicas: int
    restore_seconds: float  # the time that a turn may spend restoring KV
    prefill_tokens_per_second: int


@dataclass(frozen=True)
class Capacity:
    kv_bytes_per_token: int
    stored_bytes_per_token: int
    state_bytes: int  # of a hybrid's recurrent layers
    session_bytes: int  # the KV of one whole context, without tiering
    weights_bytes: int  # on each GPU
    hot_bytes_per_session: int
    hot_bytes: int
    warm_bytes: int  # enough to restore the active sessions without reading the disk
    cold_bytes: int
    log_bytes: int
    summary_bytes: int  # in the engines' host memory
    restore_bytes_per_turn: int  # in the worst case
    read_bytes_per_second: int  # into an engine
    write_bytes_per_second: int  # out of an engine that is prefilling a document


def capacity(shape: Shape, dtype: torch.dtype, load: Workload, bits: int = 0, ranks: int = 1) -> Capacity:
    token_bytes, hot_tokens = shape.kv_bytes_per_token(dtype), min(load.budget_tokens, load.context_tokens)
    block_bytes = shape.cache.payload_bytes(_BLOCK_TOKENS, dtype, CODECS[load.codec])
    stored_bytes = token_bytes if load.codec == "raw" else -(-(block_bytes + HEADER_BYTES) // _BLOCK_TOKENS)
    active_tokens, all_tokens = (load.context_tokens * count for count in (load.active_sessions, load.sessions))
    state_bytes = shape.cache.state_bytes
    hot_bytes = hot_tokens * token_bytes + STATES_PER_REQUEST * state_bytes
    restore_bytes = hot_tokens * stored_bytes + state_bytes
    return Capacity(
        kv_bytes_per_token=token_bytes,
        stored_bytes_per_token=stored_bytes,
        state_bytes=state_bytes,
        session_bytes=load.context_tokens * token_bytes,
        weights_bytes=shape.weight_bytes(dtype, bits, ranks),
        hot_bytes_per_session=hot_bytes,
        hot_bytes=load.active_sessions * hot_bytes,
        warm_bytes=(active_tokens * stored_bytes + load.active_sessions * state_bytes) * load.replicas,
        cold_bytes=(all_tokens * stored_bytes + load.sessions * state_bytes) * load.replicas,
        log_bytes=all_tokens * _LOG_BYTES_PER_TOKEN * load.replicas,
        summary_bytes=active_tokens * _SUMMARY_BYTES_PER_TOKEN,
        restore_bytes_per_turn=restore_bytes,
        read_bytes_per_second=round(restore_bytes / load.restore_seconds),
        write_bytes_per_second=load.prefill_tokens_per_second * stored_bytes * load.replicas,
    )
