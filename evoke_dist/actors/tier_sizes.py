"""The default sizes of a store's tiers, from the model's KV size and the node's free memory and disk."""

import contextlib
import shutil
from pathlib import Path

from evoke_client.errors import ModelError
from evoke_dist.config import Settings
from evoke_dist.store.server import Limits
from evoke_dist.telemetry import machine

_WARM_TOKENS, _COLD_TOKENS = 1 << 18, 1 << 22
_USUAL_WARM_BYTES, _USUAL_COLD_BYTES = 32 << 30, 16 << 30
_LEAST_COLD_BYTES = 256 << 20


def store_limits(settings: Settings, folder: Path, stores_on_host: int) -> Limits:
    token_bytes = 0 if settings.warm_bytes and settings.cold_bytes else _token_bytes(settings)
    warm = settings.warm_bytes or warm_bytes(token_bytes, machine.available_bytes())
    return Limits(
        warm, settings.cold_bytes or cold_bytes(token_bytes, _disk_bytes(folder, stores_on_host)), settings.log_bytes
    )


def warm_bytes(token_bytes: int, free_bytes: int) -> int:
    return min(max(_WARM_TOKENS * token_bytes, min(free_bytes // 8, _USUAL_WARM_BYTES)), free_bytes // 4)


def cold_bytes(token_bytes: int, disk_bytes: int) -> int:
    """The file can reach twice its limit, so this leaves half of the disk free."""
    return max(min(max(_COLD_TOKENS * token_bytes, _USUAL_COLD_BYTES), disk_bytes // 4), _LEAST_COLD_BYTES)


def _token_bytes(settings: Settings) -> int:
    if settings.model:  # the default models are small
        from evoke_dist.model import hub

        with contextlib.suppress(ModelError):  # the engine reports it
            return hub.kv_bytes_estimate(hub.read_config(settings.model, settings.revision))
    return 0


def _disk_bytes(folder: Path, stores_on_host: int) -> int:
    """The store's own blocks count as free, so that its limit does not shrink at every start."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    own_bytes = sum(path.stat().st_blocks * 512 for path in folder.glob("blocks/*"))
    return shutil.disk_usage(existing).free // stores_on_host + own_bytes
