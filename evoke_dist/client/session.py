"""A session, and a reply that is being streamed."""

import dataclasses
import logging
import os
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from evoke_dist.actors.service import Service
from evoke_dist.api import limits
from evoke_dist.api.requests import (
    DEFAULT_TENANT,
    Addition,
    Question,
    SessionOptions,
    SourceFile,
    check_count,
    check_name,
    check_text,
    schema_text,
)
from evoke_dist.api.results import Added, Event, Progress, Reply, SessionInfo
from evoke_dist.documents.encodings import check_encoding
from evoke_dist.documents.folders import Reader
from evoke_dist.documents.sync import SyncPlan
from evoke_dist.engine import calls
from evoke_dist.errors import InputError, NotFoundError

T = TypeVar("T")
OnProgress = Callable[[Progress], None]

_log = logging.getLogger(__name__)


class Session:
    def __init__(self, service: Callable[[], Service], name: str, tenant: str = DEFAULT_TENANT) -> None:
        self.name = name
        self._service = service
        self._options = SessionOptions(name, tenant=tenant)

    def add(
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
        return self._call(calls.Add(self._options, Addition(text, name, bool(pinned), priority, role, file)), progress)

    def add_file(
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
        reader = Reader(_log.warning, check_encoding(encoding), gitignore, follow_links)
        contents = reader.read(Path(os.path.expanduser(path)))
        try:
            stored = self.files()
        except NotFoundError:  # the session was deleted, and adding to it begins a new one
            stored = {}
        plan = SyncPlan(stored, [(contents, pinned)], name)
        added = plan.apply(
            lambda each: self.add(each.text, each.name, each.pinned, priority, progress=progress, file=each.file),
            self.remove,
        )
        for note in plan.notes:
            _log.info(note)
        context_tokens = self.info().context_tokens if plan.removals else added[-1].context_tokens
        return Added(sum(each.tokens for each in added), sum(each.prefilled_tokens for each in added), context_tokens)

    def remove(self, name: str) -> None:
        """Removes the named source, and erases its text and the KV that no other session uses."""
        self._call(calls.Remove(self._options, name))

    def recall(self, name: str) -> None:
        """Brings a source back into the hot tier. Questions attend to it, up to the next one that is remembered."""
        self._call(calls.Recall(self._options, name))

    def prefetch(self, text_or_name: str) -> None:
        """Hints that a source, or whatever matches a text, will be needed soon. It changes no answer."""
        check_text(text_or_name, "the hint")
        self._call(calls.Prefetch(self._options, text_or_name))

    def ask(
        self,
        question: str,
        max_tokens: int = Question.max_tokens,
        remember: bool = True,
        *,
        n: int = 1,
        **sampling: Any,
    ) -> Reply:
        """Greedy by default. `sampling` takes the arguments of `make_question`, such as `temperature` and `schema`.

        With `n`, the reply's `others` has `n - 1` more replies, which the session does not remember.
        """
        check_count(n, "n", most=limits.CHOICES)
        asked = make_question(question, max_tokens, remember, **self._service().sampling_defaults | sampling)
        variants = (dataclasses.replace(asked.variant(index), remember=False) for index in range(1, n))
        others = [self._call(calls.Ask(self._options, each)) for each in variants]
        return dataclasses.replace(self._call(calls.Ask(self._options, asked)), others=others or None)

    def stream(
        self,
        question: str,
        max_tokens: int = Question.max_tokens,
        remember: bool = True,
        *,
        progress: OnProgress | None = None,
        **sampling: Any,
    ) -> "Stream":
        """Like `ask`, but gives the reply in pieces."""
        asked = make_question(question, max_tokens, remember, **self._service().sampling_defaults | sampling)
        return Stream(self._service().stream(calls.Ask(self._options, asked)), progress)

    def info(self) -> SessionInfo:
        return self._call(calls.Describe(self._options))

    def files(self) -> dict[str, SourceFile]:
        """Where each source was read from, by name, as `add` was told."""
        return self._call(calls.ListFiles(self._options))

    def release(self) -> None:
        """Frees the session's hot blocks. Nothing is lost: its next request restores what it needs."""
        self._call(calls.Release(self._options))

    def delete(self, *, keep_kv: bool = False) -> None:
        """Erases the session, and the KV that no other session uses. With `keep_kv`, its KV stays as a cache."""
        self._call(calls.Delete(self._options, keeps_kv=keep_kv))

    def _call(self, call: calls.Call[T], progress: OnProgress | None = None) -> T:
        return self._service().call(call, progress)


class Stream(Iterator[str]):
    """The pieces of a reply. `reply` is set after the last one. Closing it early cancels the turn."""

    def __init__(self, events: Generator[Event, None, Reply], progress: OnProgress | None) -> None:
        self.reply: Reply | None = None
        self._events, self._progress = events, progress

    def __next__(self) -> str:
        try:
            while not isinstance(event := next(self._events), str):
                if self._progress and isinstance(event, Progress):
                    self._progress(event)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise StopIteration from None
        return event

    def close(self) -> None:
        self._events.close()


def make_question(
    text: str,
    max_tokens: int,
    remember: bool,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    ignore_eos: bool = False,
    scope: str = "recall",
    sources: str | Sequence[str] | None = None,
    top_k: int = 0,
    min_p: float = 0.0,
    typical_p: float = 1.0,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None,
    min_tokens: int = 0,
    logprobs: int | None = None,
    schema: object = None,
    regex: str | None = None,
    reply_start: str = "",
    echo: bool = False,
) -> Question:
    try:
        biases = tuple((int(token), bias) for token, bias in (logit_bias or {}).items())
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"logit_bias must map token ids to numbers, not {logit_bias!r:.80}") from None
    return Question(
        text,
        max_tokens,
        bool(remember),
        temperature,
        top_p,
        seed=secrets.randbits(63) if seed is None else seed,  # chosen here, so that a retry samples the same reply
        stop=(stop,) if isinstance(stop, str) else tuple(stop or ()),
        ignore_eos=ignore_eos,
        scope=scope,
        sources=None if sources is None else (sources,) if isinstance(sources, str) else tuple(sources),
        top_k=top_k,
        min_p=min_p,
        typical_p=typical_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        logit_bias=biases,
        min_tokens=min_tokens,
        logprobs=logprobs,
        schema=None if schema is None else schema_text(schema),
        regex=regex,
        reply_start=reply_start,
        echo=bool(echo),
    )
