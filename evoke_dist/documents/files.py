"""Decodes users' files on this machine. Also hashes weight files."""

import functools
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from pathlib import Path

import xxhash

from evoke_client.api import limits
from evoke_client.files.encodings import check_encoding, decode_text
from evoke_client.files.folders import Reader
from evoke_client.files.reading import Decoded, check_size, is_plain
from evoke_dist.documents import bounded


def start_decoding(data: bytes, name: str, encoding: str | None = None, caller: Hashable = None) -> Future[Decoded]:
    """Errors refer to the file as `name`. Anything but UTF-8 is read in the sandbox, until the future is cancelled."""
    check_size(data, name, limits.TEXT_BYTES, limits.FILES_BYTES)
    check_encoding(encoding)
    if not is_plain(data):
        return bounded.decode(data, name, encoding, caller)
    decoded = Future[Decoded]()
    decoded.set_result(decode_text(data, name, encoding))
    return decoded


def decode_document(data: bytes, name: str, encoding: str | None = None) -> str:
    return _decode(data, name, encoding)[0]


def hash_files(paths: Iterable[Path]) -> str:
    hashed = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                hashed.update(piece)
    return hashed.hexdigest()


def _decode(data: bytes, name: str, encoding: str | None) -> Decoded:
    decoding = start_decoding(data, name, encoding)
    try:
        return decoding.result()
    finally:
        decoding.cancel()  # after Ctrl-C


local_reader = functools.partial(Reader, _decode)
