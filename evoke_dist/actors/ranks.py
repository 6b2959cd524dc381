"""Tensor parallelism. An engine's actor is rank 0 of a placement group on one node, and starts the other ranks.

Plans and blocks reach them as Ray calls. Only the sums inside a step go through torch.distributed.
"""

import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

import ray
from ray.exceptions import RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError, ModelError, UnavailableError
from evoke_dist.actors.protocol import Deployment
from evoke_dist.actors.remote import cause_of
from evoke_dist.config import Settings
from evoke_dist.telemetry.machine import usable_cores

if TYPE_CHECKING:
    from evoke_dist.model.loading import Model
    from evoke_dist.model.parallel import Rank

_CPU_SHARE = 0.001  # a bundle must ask for something
_STEP_TIMEOUT = timedelta(hours=1)
_FOLLOWER_THREADS = 16


def placement_group(name: str, node_id: str, ranks: int, on_gpus: bool, is_detached: bool) -> PlacementGroup:
    """Finds an engine's group by its name, or makes it."""
    try:
        return cast(PlacementGroup, ray.util.get_placement_group(name))
    except ValueError:
        bundles, on_node = (
            [{"GPU": 1.0} if on_gpus else {"CPU": _CPU_SHARE}] * ranks,
            [{"ray.io/node-id": node_id}] * ranks,
        )
        lifetime = "detached" if is_detached else None
        made = ray.util.placement_group(bundles, name=name, lifetime=lifetime, bundle_label_selector=on_node)
        return cast(PlacementGroup, made)


def prepare_process(deployment: Deployment) -> int:
    """Sets what must be set before torch and the hub's client are imported. Returns the number of compute threads."""
    settings = deployment.settings
    threads = settings.threads or max(usable_cores() // settings.tensor_parallel_size, 1)
    # Torch's threads must not spin on the cores that the native kernels' threads are about to use.
    os.environ.update(OMP_NUM_THREADS=str(threads), GOMP_SPINCOUNT="3000", KMP_BLOCKTIME="0")
    os.environ.update(TOKENIZERS_PARALLELISM="false")
    deployment.set_up_hub()
    return threads


def load_rank(settings: Settings, report: Callable[[Progress], None], rank: "Rank", hot_tokens: int | None) -> "Model":
    from evoke_dist.model.loading import load_model

    return load_model(
        settings.model,
        settings.dtype,
        _device_name(settings),
        settings.hot_bytes,
        report,
        revision=settings.revision,
        quantization=settings.quantization,
        rank=rank,
        hot_tokens=hot_tokens,
        uses_reference=settings.kernels == "reference",
    )


def _device_name(settings: Settings) -> str | None:
    """An actor that Ray gave a GPU must use it. Otherwise it would fall back to the CPU if torch saw none."""
    return settings.device or ("cuda" if ray.get_gpu_ids() else None)


class Leader:
    """Rank 0's side. `on_loss` is called if another rank dies, with its error if it could not start."""

    def __init__(self, deployment: Deployment, on_loss: Callable[[EvokeError | None], None]) -> None:
        self._deployment, self._on_loss = deployment, on_loss
        self.followers: list[RemoteFollower] = []

    def join(self, hot_tokens: int) -> None:
        settings = self._deployment.settings
        if settings.tensor_parallel_size == 1:
            return
        group = ray.util.get_current_placement_group()
        assert group
        with tempfile.TemporaryDirectory(prefix="evoke-ranks-") as folder:
            for index in range(1, settings.tensor_parallel_size):
                options = {
                    "num_cpus": 0,
                    "num_gpus": group.bundle_specs[index].get("GPU", 0),
                    "enable_task_events": False,
                }
                placed = PlacementGroupSchedulingStrategy(group, index)
                kind: Any = ray.remote(FollowerActor)
                actor = kind.options(scheduling_strategy=placed, max_concurrency=_FOLLOWER_THREADS, **options).remote()
                actor.run.remote(self._deployment, index, folder, hot_tokens).future().add_done_callback(self._ended)
                self.followers.append(RemoteFollower(actor))
            _meet(settings, 0, folder)

    def _ended(self, run: Future[None]) -> None:
        if isinstance(error := run.exception(), RayTaskError):
            own = error.cause if isinstance(error.cause, EvokeError) else None
            return self._on_loss(own or ModelError(f"a rank did not start: {cause_of(error)}"))
        self._on_loss(None)


class RemoteFollower:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def forward(self, passes: Sequence[Any]) -> Future[Any]:
        return _translated(self._actor.forward.remote(passes))

    def copy_out(self, slots: Any) -> Future[bytes]:
        return _translated(self._actor.copy_out.remote(slots))

    def copy_in(self, slots: Any, payload: bytes) -> Future[None]:
        return _translated(self._actor.copy_in.remote(slots, payload))


class FollowerActor:
    """Ray ends it when rank 0's process ends."""

    def __init__(self) -> None:
        self._loaded = threading.Event()

    def run(self, deployment: Deployment, index: int, folder: str, hot_tokens: int) -> None:
        """Loads its share of the model, and then never returns, so that rank 0 hears at once of its death."""
        threads, settings = prepare_process(deployment), deployment.settings
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Ray's arrays are only read
        import torch

        from evoke_dist.engine.executor.fast_paths import check_fast_paths
        from evoke_dist.engine.kv.hot_pages import HotPages
        from evoke_dist.model.parallel import Rank

        torch.set_num_threads(threads)
        rank = Rank(index, settings.tensor_parallel_size, lambda _: _meet(settings, index, folder))
        self._model = load_rank(settings, lambda _: None, rank, hot_tokens)
        self._pages = HotPages(self._model)
        check_fast_paths(self._model.decoder, self._pages)  # its passes pair up with those of rank 0's check
        self._loaded.set()
        threading.Event().wait()

    def forward(self, passes: Sequence[Any]) -> Any:
        self._loaded.wait()
        from evoke_dist.engine.executor.executor import follow

        try:
            return follow(self._model.decoder, self._pages, passes)
        except BaseException:  # the other ranks would wait for this one's sums
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    def copy_out(self, slots: Any) -> bytes:
        self._loaded.wait()
        return bytes(self._pages.copy_out(self._pages.of(slots)))

    def copy_in(self, slots: Any, payload: bytes) -> None:
        self._loaded.wait()
        self._pages.copy_in(self._pages.of(slots), memoryview(payload))


def _meet(settings: Settings, index: int, folder: str) -> None:
    """The ranks share a host, so they meet through a file, and listen only on loopback."""
    from torch import distributed

    from evoke_dist.model.devices import choose_device

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    backend = "nccl" if choose_device(settings.device).type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, f"file://{folder}/meeting", _STEP_TIMEOUT, settings.tensor_parallel_size, index
    )
    distributed.barrier()  # after it, the file is no longer needed


def _translated(reference: Any) -> Future[Any]:
    def finish(done: Future[Any]) -> None:
        if error := done.exception():
            return result.set_exception(UnavailableError(f"a rank of the engine has failed ({type(error).__name__})"))
        result.set_result(done.result())

    result = Future[Any]()
    reference.future().add_done_callback(finish)
    return result
