"""A gRPC connection to one store: its control calls, and the transport that works everywhere."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.errors import UnavailableError
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire
from evoke_dist.transport.interface import Deliver


class Channel:
    name = "grpc"

    def __init__(self, address: str) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address, wire.OPTIONS)
        self._methods = {
            method.name: getattr(self._channel, method.kind)(
                f"/{wire.SERVICE.full_name}/{method.name}", method.request[0], method.response[1]
            )
            for method in wire.METHODS
        }

    def call(self, method: str, request: Any, timeout_seconds: float) -> Any:
        with self._errors():
            return self._methods[method](request, timeout=timeout_seconds)

    def stream(self, method: str, request: Any, timeout_seconds: float) -> Generator[Any, None, None]:
        with self._errors():
            responses = self._methods[method](request, timeout=timeout_seconds)
            try:
                yield from responses
            finally:
                responses.cancel()

    @contextmanager
    def started(self, method: str, request: Any, timeout_seconds: float) -> Iterator[Callable[[], bool]]:
        """Begins a call. Gives a function that says whether it has ended, and raises if it has failed."""
        call = self._methods[method].future(request, timeout=timeout_seconds)

        def ended() -> bool:
            with self._errors():
                return call.done() and call.result() is not None

        try:
            yield ended
        finally:
            call.cancel()

    def read(self, keys: Sequence[BlockKey], deliver: Deliver, timeout_seconds: float) -> None:
        blocks = self.stream("GetBlocks", pb.Keys(keys=keys), timeout_seconds)
        for key, (tier, data) in zip(keys, blocks, strict=True):
            if (payload := unpack(key, data)) is not None:
                deliver(key, wire.TIERS[tier], payload)

    def write(self, blocks: Sequence[Buffer], timeout_seconds: float) -> None:
        self.call("PutBlocks", (wire.encode_block(pb.TIER_WARM, block) for block in blocks), timeout_seconds)

    def close(self) -> None:
        self._channel.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            for kind, status in wire.STATUSES.items():
                if error.code() == status:
                    raise kind(error.details()) from None
            raise UnavailableError(f"the store at {self.address} did not answer ({error.code().name})") from None
