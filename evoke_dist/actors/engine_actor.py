"""An engine as an actor. It answers at once, and loads its model in the background."""

import asyncio
import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from evoke_dist.actors.operations import Operations
from evoke_dist.actors.protocol import Deployment, EngineState, Request, Update
from evoke_dist.actors.service import Service
from evoke_dist.api.requests import SessionOptions
from evoke_dist.api.results import Progress
from evoke_dist.engine.scheduler.call import Call
from evoke_dist.errors import (
    BusyError,
    CancelledError,
    EvokeError,
    InputError,
    ModelError,
    StoreFullError,
    UnavailableError,
)
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.machine import usable_cores

if TYPE_CHECKING:
    from evoke_dist.engine.engine import Engine

_CANCEL_SECONDS = 20.0
_OUTCOMES = {CancelledError: "cancelled", InputError: "refused", StoreFullError: "refused", BusyError: "refused"}
_log = logging.getLogger(__name__)


class EngineActor:
    def __init__(self, deployment: Deployment) -> None:
        if deployment.home is not None:
            os.environ["HOME"] = deployment.home  # the model cache is there
        self._settings, self._quotas_bytes = deployment.settings, deployment.access.quotas_bytes
        self._journal = journal.Journal()
        self._stores = StorePool(Roster({}), self._settings.transport)
        self._namespace, self._idle_peers = deployment.namespace, list[str]()
        self._operations = Operations()
        self._engine: Engine | None = None
        self._state = EngineState(progress=Progress("Starting the engine"))
        threading.Thread(target=self._load, name="evoke-load", daemon=True).start()

    async def sync(self, roster: Roster, local_store: str | None, idle_peers: list[str]) -> EngineState:
        self._stores.update(roster, local_store)
        self._idle_peers = idle_peers
        self._operations.drop_abandoned()
        state = EngineState(self._engine.info(), requests=self._operations.running) if self._engine else self._state
        return dataclasses.replace(state, entries=self._journal.take())

    async def oversee(self, method: str, *arguments: Any) -> Any:
        return await asyncio.to_thread(getattr(self._ready().oversight, method), *arguments)

    async def start(self, request: Request, streams: bool) -> Update:
        self._operations.start(request, streams, functools.partial(self._run, request))
        return await self._operations.poll(request.id, 0)

    async def poll(self, request_id: str, seen_events: int) -> Update:
        return await self._operations.poll(request_id, seen_events)

    async def cancel(self, request_id: str) -> None:
        await self._operations.cancel([request_id])

    async def close(self) -> None:
        await self._operations.cancel(None, _CANCEL_SECONDS)
        if self._engine is not None:
            await asyncio.to_thread(self._engine.close)

    def _ready(self) -> "Engine":
        if self._engine is None:
            raise UnavailableError("the engine is restarting")
        return self._engine

    def _run(self, request: Request, call: Call) -> Any:
        engine, first, outcome = self._ready(), request.arguments[0], "failed"
        with journal.about(
            request.id, *((first.tenant, first.name) if isinstance(first, SessionOptions) else ("", ""))
        ):
            try:
                result, outcome = getattr(engine, request.method)(*request.arguments, call), "done"
                return result
            except EvokeError as error:
                outcome = next((name for kind, name in _OUTCOMES.items() if isinstance(error, kind)), outcome)
                journal.tell(outcome, f"{request.method}: {error}")
                raise
            except Exception as error:
                _log.exception("%s failed", request.method)
                raise EvokeError(f"the engine failed: {type(error).__name__}: {error}") from None
            finally:
                engine.runtime.tally.add(f"requests/{outcome}")

    def _helpers(self) -> list[Callable[..., int]]:
        return [functools.partial(Service(self._namespace).call_engine, peer, "help_read") for peer in self._idle_peers]

    def _load(self) -> None:
        settings, threads = self._settings, self._settings.threads or usable_cores()
        # Torch's threads must not spin on the cores that the native kernels' threads are about to use.
        os.environ.update(OMP_NUM_THREADS=str(threads), GOMP_SPINCOUNT="3000", KMP_BLOCKTIME="0")
        os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1")

        def report(progress: Progress) -> None:
            self._state = EngineState(progress=progress)

        try:
            # Imported here, because clients import this module too and torch takes seconds.
            import torch

            from evoke_dist.engine.engine import Engine
            from evoke_dist.model.loading import load_model

            torch.set_num_threads(threads)
            model = load_model(settings.model, settings.dtype, settings.device, settings.hot_bytes, report)
            self._engine = Engine(
                model,
                self._stores,
                settings.embedder,
                report,
                settings.prefetch_bytes,
                self._helpers,
                self._quotas_bytes,
            )
        except EvokeError as error:
            self._state = EngineState(error=error)
        except Exception as error:
            _log.exception("the engine did not start")
            self._state = EngineState(error=ModelError(f"the engine did not start: {type(error).__name__}: {error}"))
