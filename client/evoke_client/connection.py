"""What a client shares with its sessions and jobs: the transport, and the service's profile."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from evoke_client.errors import EvokeError
from evoke_client.files.reading import Decode, Decoded
from evoke_client.transport import Profile, Transport

T = TypeVar("T")

log = logging.getLogger("evoke_dist.client")  # one logger serves both distributions


class Connection:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._profile: Profile | None = None
        self._is_closed = False
        # A reader waits for decoding, which uses the loop's default threads, so it must not take one of those.
        self._readers = ThreadPoolExecutor(thread_name_prefix="evoke-files")

    @property
    def transport(self) -> Transport:
        if self._is_closed:
            raise EvokeError("the client is closed")
        return self._transport

    async def profile(self) -> Profile:
        if self._profile is None:
            self._profile = await self.transport.profile()
        return self._profile

    async def read_files(self, read: Callable[[Decode], T]) -> T:
        """Runs `read` on a thread, since disks block. After a cancellation, it ends at the next file to decode."""
        loop = asyncio.get_running_loop()
        transport = self.transport
        is_over = threading.Event()
        decodings: set[Future[Decoded]] = set()

        def decode(data: bytes, name: str, encoding: str | None) -> Decoded:
            decoding = asyncio.run_coroutine_threadsafe(transport.decode(data, name, encoding), loop)
            decodings.clear()
            decodings.add(decoding)
            if is_over.is_set():
                decoding.cancel()
            return decoding.result()

        try:
            return await loop.run_in_executor(self._readers, read, decode)
        finally:
            is_over.set()
            for decoding in decodings.copy():
                decoding.cancel()

    async def close(self) -> None:
        self._is_closed = True
        self._readers.shutdown(wait=False)
        await self._transport.close()
