"""Reads the files that are sent inside messages. A client resends them at every turn, so their texts are kept."""

import base64
import binascii
import mimetypes
import os
import threading
from collections import OrderedDict

import xxhash

from evoke_dist.api.history import ChatMessage
from evoke_dist.api.requests import check_name, check_text
from evoke_dist.documents.files import decode_document
from evoke_dist.documents.formats import visible_text
from evoke_dist.errors import InputError

_KEPT_CHARACTERS = 64 << 20
_VAGUE_TYPES = ("text/plain", "application/octet-stream")


class FileReader:
    """One tenant's. It is thread-safe, and blocks."""

    def __init__(self) -> None:
        self._texts, self._characters = OrderedDict[tuple[bytes, str], str](), 0
        self._lock = threading.Lock()

    def message(self, name: str | None, data: str | None, media_type: str | None = None) -> ChatMessage:
        """`data` is base64, or a `data:` URL. A name without a suffix gets that of the media type."""
        if data is None:
            raise InputError("a file must come with its data, in base64: file ids and URLs are not supported")
        if data.startswith("data:"):
            head, _, data = data.partition(",")
            media_type = head.removeprefix("data:").partition(";")[0]
        name = _file_name(name, media_type)
        key = xxhash.xxh3_128_digest(data.encode()), name
        with self._lock:
            text = self._texts.get(key)
        return ChatMessage("user", text or self._read(key, data, name), file=name)

    def _read(self, key: tuple[bytes, str], data: str, name: str) -> str:
        try:
            content = base64.b64decode("".join(data.split()), validate=True)
        except (binascii.Error, ValueError):
            raise InputError(f"the data of {name} is not valid base64") from None
        check_text(text := visible_text(decode_document(content, name), name), name)
        with self._lock:
            self._characters += len(text) * (key not in self._texts)
            self._texts[key] = text
            while self._characters > _KEPT_CHARACTERS:
                self._characters -= len(self._texts.popitem(last=False)[1])
        return text


def text_message(name: str | None, text: str) -> ChatMessage:
    """For a file that was sent as text."""
    check_text(text, name := _file_name(name, None))
    return ChatMessage("user", visible_text(text, name), file=name)


def _file_name(name: str | None, media_type: str | None) -> str:
    check_name(name := name or "file", "a file's name")
    suffix = mimetypes.guess_extension(media_type) if media_type and media_type not in _VAGUE_TYPES else None
    return name if not suffix or os.path.splitext(name)[1][1:].isalpha() else name + suffix
