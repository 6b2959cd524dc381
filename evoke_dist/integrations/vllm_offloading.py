"""vLLM's own offloading connector, with the store pool behind its CPU tier. It serves hybrid and sliding-window models.

docs/engines.md shows how to enable it.
"""

import copy
import os
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector

from evoke_dist.blocks.keys import KeySpace
from evoke_dist.integrations.prefixes import adapter_fingerprint
from evoke_dist.integrations.remote_pool import DEFAULT_URL
from evoke_dist.integrations.vllm_workers import Handshake, check_version, worker_space

_TIER = {"type": "EvokeTier", "module_path": "evoke_dist.integrations.vllm_tier"}


class OffloadingConnector(offloading_connector.OffloadingConnector):
    """It keeps its parent's name, because vLLM recognizes that connector by name in several places."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        check_version("EVOKE's OffloadingConnector", oldest=(0, 36))
        super().__init__(_with_tier(vllm_config), role, kv_cache_config)
        self._config = vllm_config
        self._spaces: list[KeySpace] = []

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *others: Any, **named: Any) -> Any:
        return super().build_prom_metrics(_with_tier(vllm_config), *others, **named)

    # In a worker

    def get_handshake_metadata(self) -> Handshake:
        cache = self._kv_cache_config
        layers = [group.kv_cache_specs for group in cache.kv_cache_groups]
        return Handshake(worker_space(self._config, (cache.kv_cache_layout, layers)))

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        self._spaces = [metadata[rank].space for rank in sorted(metadata)]
        self._tier.set_spaces(self._spaces, generation=b"")

    def on_new_request(self, request: Any) -> None:
        """vLLM's block hashes cover an adapter's name and path, but not its content."""
        adapter = adapter_fingerprint(request.lora_request.lora_path) if request.lora_request else ""
        if adapter is not None:
            self._tier.admit(request.request_id, adapter)
        super().on_new_request(request)

    def reset_cache(self) -> bool:
        """vLLM calls this when its weights have changed in memory, where the keys' fingerprint cannot see it."""
        super().reset_cache()
        self._tier.set_spaces(self._spaces, generation=os.urandom(16))
        return True

    @property
    def _tier(self) -> Any:
        return self.scheduler.manager.secondary_tiers[-1]


def _with_tier(vllm_config: Any) -> Any:
    """Returns a copy of the config, in which EVOKE's settings have become vLLM's settings for a last tier."""
    extra = dict(vllm_config.kv_transfer_config.kv_connector_extra_config)
    extra.pop("tenant", None)
    tier = _TIER | {"url": extra.pop("url", DEFAULT_URL)}
    extra["secondary_tiers"] = [*extra.get("secondary_tiers", []), tier]
    extra["spec_name"] = "TieringOffloadingSpec"
    config = copy.copy(vllm_config)
    config.kv_transfer_config = copy.copy(vllm_config.kv_transfer_config)
    config.kv_transfer_config.kv_connector_extra_config = extra
    return config
