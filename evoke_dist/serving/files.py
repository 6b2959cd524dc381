"""Reads the files that callers send, in the sandbox. A chat's files come again at every turn, so they are kept."""

import asyncio
import base64
import binascii
import copy
import mimetypes
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import xxhash
from fastapi import Request

from evoke_client.api.requests import check_name, check_text
from evoke_client.errors import InputError
from evoke_dist.api.history import valid_unicode
from evoke_dist.documents import bounded
from evoke_dist.documents.files import start_decoding
from evoke_dist.documents.formats import is_rendered
from evoke_dist.serving.parts import Piece, unreadable
from evoke_dist.serving.running import outcome_of

T = TypeVar("T")

_KEPT_CHARACTERS = 64 << 20
_VAGUE_TYPES = ("text/plain", "application/octet-stream")
_UNREAD = "(not read yet)"

_Key = tuple[bytes, str, bool]  # a digest of what was sent, the file's name, and whether it was sent as base64


async def read_upload(request: Request, data: bytes, name: str, encoding: str | None = None) -> str:
    """The work ends if the client disconnects. The request's body must have been read."""
    decoding = await asyncio.to_thread(start_decoding, data, name, encoding, request.state.caller.tenant)
    return (await outcome_of(decoding, request))[0]


class KeptFiles:
    """The texts of one tenant's latest files."""

    def __init__(self) -> None:
        self._pieces = OrderedDict[_Key, Piece]()
        self._characters = 0
        self._lock = threading.Lock()

    async def translate(self, request: Request, translate: Callable[["FileReader"], T]) -> T:
        """Runs `translate` on a thread, and again if it met new files. No thread waits while those are read."""
        reader = FileReader(self.get, {}, {})
        translated = await asyncio.to_thread(translate, reader)
        if not reader.unread:
            return translated
        for key, sent in reader.unread.items():
            reader.pieces[key] = await _read(request, sent, *key[1:])
            self._keep(key, reader.pieces[key])
        return await asyncio.to_thread(translate, reader)

    def get(self, key: _Key) -> Piece | None:
        with self._lock:
            return self._pieces.get(key)

    def _keep(self, key: _Key, piece: Piece) -> None:
        with self._lock:
            if key not in self._pieces:
                self._characters += len(piece.text)
                self._pieces[key] = piece
            while self._characters > _KEPT_CHARACTERS:
                self._characters -= len(self._pieces.popitem(last=False)[1].text)


@dataclass
class FileReader:
    """One request's files. For one that has not been read, it gives a stand-in, and notes the file in `unread`."""

    kept: Callable[[_Key], Piece | None]
    pieces: dict[_Key, Piece]
    unread: dict[_Key, str]

    def piece(self, name: str | None, data: str | None, media_type: str | None = None) -> Piece:
        """`data` is base64, or a `data:` URL. A name without a suffix gets that of the media type."""
        if data is None:
            return unreadable(
                InputError("a file must come with its data, in base64: file ids and URLs are not supported")
            )
        if data.startswith("data:"):
            head, _, data = data.partition(",")
            media_type = head.removeprefix("data:").partition(";")[0]
        return self._piece(_file_name(name, media_type), data, is_base64=True)

    def text_piece(self, name: str | None, text: str) -> Piece:
        """For a file that was sent as text."""
        name = _file_name(name, None)
        if not text.strip():
            return unreadable(InputError(f"{name} is empty"))
        return self._piece(name, valid_unicode(text), is_base64=False) if is_rendered(name) else Piece(text, name)

    def _piece(self, name: str, sent: str, is_base64: bool) -> Piece:
        key = xxhash.xxh3_128_digest(sent.encode(errors="replace")), name, is_base64
        piece = self.pieces.get(key) or self.kept(key)
        if piece is None:
            self.unread[key] = sent
            return Piece(_UNREAD, name)
        self.pieces[key] = piece
        return piece


async def _read(request: Request, sent: str, name: str, is_base64: bool) -> Piece:
    text = sent
    try:
        if is_base64:
            text = await read_upload(request, await asyncio.to_thread(_from_base64, sent, name), name)
        if is_rendered(name):
            text = await outcome_of(bounded.visible_text(text, name, request.state.caller.tenant), request)
        check_text(text, name)
    except InputError as error:
        return unreadable(copy.copy(error))  # without its traceback, which holds the file
    return Piece(text, name)


def _from_base64(data: str, name: str) -> bytes:
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError):
        raise InputError(f"the data of {name} is not valid base64") from None


def _file_name(name: str | None, media_type: str | None) -> str:
    name = valid_unicode(name or "file")
    check_name(name, "a file's name")
    suffix = mimetypes.guess_extension(media_type) if media_type and media_type not in _VAGUE_TYPES else None
    return name if not suffix or os.path.splitext(name)[1][1:].isalpha() else name + suffix
