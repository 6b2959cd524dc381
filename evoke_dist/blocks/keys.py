"""Computes block keys. No other module makes one."""

import hashlib
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import NewType

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
BlockKey = NewType("BlockKey", bytes)  # 8 bytes identify the key space, and 24 identify the tokens and context
Context = NewType("Context", bytes)  # a hash chain over the keys of the blocks that a block attended to

KEY_BYTES = 32
NO_CONTEXT = Context(b"")
UNLOGGED = b"unlogged"  # the prefix of keys that no session log refers to
SPACE_BYTES = 8


@dataclass(frozen=True)
class KeySpace:
    """Everything besides the tokens and their context that determines a block's KV, or who may read it."""

    weights: str  # a fingerprint of the weights and the architecture, never the model's name
    rope: str
    dtype: str
    layout: str
    codec: str
    tenant: str

    def block(self, context: Context, tokens: Tokens) -> BlockKey:
        return self._key(b"block", context, tokens.astype("<i4").tobytes())

    def summaries(self, embedder: str, blocks: Iterable[BlockKey]) -> BlockKey:
        """The key under which the embeddings of a segment's blocks are stored."""
        return self._key(b"summaries", embedder.encode(), *blocks)

    def derived(self, kind: str, *inputs: bytes) -> BlockKey:
        """The key for any other value that the model computes. `inputs` must include everything that affects it."""
        return self._key(b"derived", kind.encode(), *inputs)

    def prefix(self, context: bytes) -> BlockKey:
        """The key of a prefix block from another engine, such as vLLM. Garbage collection skips these keys."""
        return BlockKey(UNLOGGED + self._key(b"prefix", context)[SPACE_BYTES:])

    @property
    def key_prefix(self) -> bytes:
        """The bytes that the keys of this key space start with."""
        return self._digest[:SPACE_BYTES]

    def owns(self, key: BlockKey | None) -> bool:
        return key is not None and key.startswith(self.key_prefix)

    @cached_property
    def _digest(self) -> bytes:
        return digest(*(field.encode() for field in astuple(self)))

    def _key(self, *parts: bytes) -> BlockKey:
        return BlockKey(self.key_prefix + digest(self._digest, *parts)[: KEY_BYTES - SPACE_BYTES])


def extend_context(context: Context, key: BlockKey) -> Context:
    """Extends the hash chain: returns the context of the block that follows `key`."""
    return Context(digest(context, key))


def digest(*parts: bytes) -> bytes:
    """SHA-256 over length-prefixed parts, so that different splits of the same bytes give different hashes."""
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()
