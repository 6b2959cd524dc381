"""What the two vLLM connectors share: the check of vLLM's version, and the key space that each worker reports."""

import logging
import re
from dataclasses import dataclass
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.parallel_state import get_pp_group, get_tensor_model_parallel_rank

from evoke_client.api.requests import DEFAULT_TENANT
from evoke_client.errors import InputError
from evoke_dist.blocks.keys import KeySpace
from evoke_dist.integrations.prefixes import key_space, model_fingerprint

_TESTED_VLLM = (0, 36)
_log = logging.getLogger(__name__)


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """Sends a worker's key space to the scheduler, because only the worker knows its backend and KV layout."""

    space: KeySpace


def check_version(connector: str, oldest: tuple[int, int]) -> None:
    version = tuple(int(number) for number in re.findall(r"\d+", vllm.__version__)[:2])
    if version < oldest:
        raise InputError(f"{connector} needs vLLM {oldest[0]}.{oldest[1]} or later, and this is {vllm.__version__}")
    if version > _TESTED_VLLM:
        _log.warning("%s was tested with vLLM %d.%d, and this is %s", connector, *_TESTED_VLLM, vllm.__version__)


def worker_space(config: Any, blocks: object) -> KeySpace:
    """`blocks` describes how the connector lays out a block's bytes."""
    model = config.model_config
    loading = config.load_config
    weights = model_fingerprint(model.model, model.revision, loading.download_dir, loading.load_format)
    ignored = ("_name_or_path", "transformers_version")
    settings = {name: value for name, value in model.hf_config.to_dict().items() if name not in ignored}
    settings["max_model_len"] = model.max_model_len  # LongRoPE chooses its frequencies by it
    dtypes = (model.dtype, config.cache_config.cache_dtype, model.quantization)
    backends = [backend.get_name() for backend in get_current_attn_backends(config)]
    rank = (get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size, get_pp_group().rank_in_group)
    tenant = config.kv_transfer_config.get_from_extra_config("tenant", DEFAULT_TENANT)
    return key_space(weights, sorted(settings.items()), dtypes, (vllm.__version__, backends, blocks, rank), tenant)
