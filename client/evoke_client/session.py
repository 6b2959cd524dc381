"""A session, and a reply that is being streamed."""

import asyncio
import dataclasses
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, Self

from evoke_client.api import calls, limits
from evoke_client.api.requests import (
    Addition,
    Question,
    SessionOptions,
    SourceFile,
    check_count,
    check_name,
    make_question,
)
from evoke_client.api.results import Added, Event, Progress, Reply, SessionInfo
from evoke_client.connection import Connection, log
from evoke_client.errors import InputError, NotFoundError
from evoke_client.files.encodings import check_encoding
from evoke_client.files.folders import Reader
from evoke_client.files.sync import SyncPlan
from evoke_client.transport import Emit

OnProgress = Callable[[Progress], None]
Turn = Callable[[Emit], Coroutine[Any, Any, Reply]]


class AsyncSession:
    """`AsyncClient.session` gives one. Cancelling a task cancels its call, and the session is then unchanged."""

    def __init__(self, connection: Connection, options: SessionOptions, sampling: Mapping[str, float]) -> None:
        self.name = options.name
        self._connection = connection
        self._options = options
        self._sampling = sampling

    async def add(
        self,
        text: str,
        name: str | None = None,
        pinned: bool = False,
        priority: float = 1.0,
        *,
        role: str | None = None,
        progress: OnProgress | None = None,
        file: SourceFile | None = None,
    ) -> Added:
        """Adds a document, replacing any of the same name. With a `role`, the text is a turn of the conversation."""

        def emit(event: Event) -> None:
            if progress and isinstance(event, Progress):
                progress(event)

        call = calls.Add(self._options, Addition(text, name, bool(pinned), priority, role, file))
        return await self._connection.transport.run(call, emit if progress else None)

    async def add_file(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        pinned: bool = False,
        priority: float = 1.0,
        *,
        encoding: str | None = None,
        gitignore: bool = True,
        follow_links: bool = False,
        progress: OnProgress | None = None,
    ) -> Added:
        """Adds a file, or the files in a folder, as `evoke ask` reads them. The result counts all of them.

        Adding a folder again makes the session match it. `name` takes the place of `path` in the sources' names.
        """
        if not isinstance(path, str | os.PathLike) or path == "":  # an empty path would mean the working directory
            raise InputError(f"path must name a file or a folder, not {path!r:.80}")
        if name is not None:
            check_name(name, "the source's name")
        check_encoding(encoding)
        expanded = Path(os.path.expanduser(path))
        contents = await self._connection.read_files(
            lambda decode: Reader(decode, log.warning, encoding, gitignore, follow_links).read(expanded)
        )
        try:
            stored = await self.files()
        except NotFoundError:  # the session was deleted, and adding to it begins a new one
            stored = {}
        plan = await asyncio.to_thread(SyncPlan, stored, [(contents, pinned)], name)
        added = [
            await self.add(each.text, each.name, each.pinned, priority, progress=progress, file=each.file)
            for each in plan.additions.values()
        ]
        for source in plan.removals:
            await self.remove(source)
        for note in plan.notes:
            log.info(note)
        context_tokens = (await self.info()).context_tokens if plan.removals else added[-1].context_tokens
        return Added(sum(each.tokens for each in added), sum(each.prefilled_tokens for each in added), context_tokens)

    async def remove(self, name: str) -> None:
        """Removes the named source, and erases its text and the KV that no other session uses."""
        await self._connection.transport.run(calls.Remove(self._options, name))

    async def recall(self, name: str) -> None:
        """Brings a source back into the hot tier. Questions attend to it, up to the next one that is remembered."""
        await self._connection.transport.run(calls.Recall(self._options, name))

    async def prefetch(self, text_or_name: str) -> None:
        """Hints that a source, or whatever matches a text, will be needed soon. It changes no answer."""
        await self._connection.transport.run(calls.Prefetch(self._options, text_or_name))

    async def ask(
        self,
        /,
        question: str,
        max_tokens: int = Question.max_tokens,
        remember: bool = True,
        *,
        n: int = 1,
        **sampling: Any,
    ) -> Reply:
        """Greedy by default. `sampling` takes the fields of `Question`, such as `temperature` and `schema`.

        With `n`, the reply's `others` has `n - 1` more replies, which the session does not remember.
        """
        check_count(n, "n", most=limits.CHOICES)
        asked = make_question(question, max_tokens, remember, {**self._sampling, **sampling})
        variants = (dataclasses.replace(asked.variant(index), remember=False) for index in range(1, n))
        others = [await self._connection.transport.run(calls.Ask(self._options, each)) for each in variants]
        reply = await self._connection.transport.run(calls.Ask(self._options, asked))
        return dataclasses.replace(reply, others=others or None)

    def stream(
        self,
        question: str,
        max_tokens: int = Question.max_tokens,
        remember: bool = True,
        *,
        progress: OnProgress | None = None,
        **sampling: Any,
    ) -> "AsyncStream":
        """Like `ask`, but gives the reply in pieces. The turn starts when the first piece is asked for."""
        asked = make_question(question, max_tokens, remember, {**self._sampling, **sampling})
        call = calls.Ask(self._options, asked)
        transport = self._connection.transport
        return AsyncStream(lambda emit: transport.run(call, emit), progress)

    async def info(self) -> SessionInfo:
        return await self._connection.transport.run(calls.Describe(self._options))

    async def files(self) -> dict[str, SourceFile]:
        """Where each source was read from, by name, as `add` was told."""
        return await self._connection.transport.run(calls.ListFiles(self._options))

    async def release(self) -> None:
        """Frees the session's hot blocks. Nothing is lost: its next request restores what it needs."""
        await self._connection.transport.run(calls.Release(self._options))

    async def delete(self, *, keep_kv: bool = False) -> None:
        """Erases the session, and the KV that no other session uses. With `keep_kv`, its KV stays as a cache."""
        await self._connection.transport.run(calls.Delete(self._options, bool(keep_kv)))


class AsyncStream(AsyncIterator[str]):
    """The pieces of a reply. `reply` is set after the last one.

    The turn is cancelled if the stream is closed or dropped early, or if the task that began to read it is cancelled.
    """

    def __init__(self, turn: Turn, progress: OnProgress | None) -> None:
        self.reply: Reply | None = None
        self.turn = turn
        self._progress = progress
        self._events = asyncio.Queue[Event | None]()
        self._task: asyncio.Task[Reply] | None = None
        self._has_ended = False

    async def __anext__(self) -> str:
        if self._has_ended:
            raise StopAsyncIteration
        if self._task is None:
            self._task = _start(self.turn, self._events)
        try:
            while (event := await self._events.get()) is not None:
                if isinstance(event, str):
                    return event
                if self._progress and isinstance(event, Progress):
                    self._progress(event)
        except BaseException:
            await self.aclose()
            raise
        self._has_ended = True
        self.reply = self._task.result()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._has_ended = True
        if self._task:
            _cancel(self._task)
            await asyncio.wait([self._task])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if self._task and not self._task.done() and not self._task.get_loop().is_closed():
            self._task.get_loop().call_soon_threadsafe(_cancel, self._task)


def _start(turn: Turn, events: asyncio.Queue[Event | None]) -> asyncio.Task[Reply]:
    """None follows the turn's last event. The task does not refer to its stream, which can therefore be dropped."""
    task = asyncio.create_task(turn(events.put_nowait))
    reader = asyncio.current_task()
    assert reader

    def follow_reader(ended: asyncio.Task[Any]) -> None:
        if ended.cancelled():
            _cancel(task)

    def end(_: object) -> None:
        reader.remove_done_callback(follow_reader)
        events.put_nowait(None)

    reader.add_done_callback(follow_reader)
    task.add_done_callback(end)
    return task


def _cancel(task: asyncio.Task[Reply]) -> None:
    if not task.cancelling():  # a second cancellation would interrupt the cleanup
        task.cancel()
