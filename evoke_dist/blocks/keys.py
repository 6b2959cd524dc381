"""The one place where keys are made."""

import hashlib
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import NewType

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
BlockKey = NewType("BlockKey", bytes)  # 8 bytes that name its key space, then 24 that name the computation
Context = NewType("Context", bytes)  # a digest of the keys that a block was computed behind, in order

KEY_BYTES = 32
NO_CONTEXT = Context(b"")
UNLOGGED = b"unlogged"
SPACE_BYTES = 8


@dataclass(frozen=True)
class KeySpace:
    """Everything besides the tokens and their context that decides a block's bytes, or who may read them."""

    weights: str  # a fingerprint of the tensors and of the arithmetic around them, never the model's name
    rope: str
    dtype: str
    layout: str
    codec: str
    tenant: str

    def block(self, context: Context, tokens: Tokens) -> BlockKey:
        return self._key(b"block", context, tokens.astype("<i4").tobytes())

    def summaries(self, embedder: str, blocks: Iterable[BlockKey]) -> BlockKey:
        """Where the embeddings of a segment's blocks are kept."""
        return self._key(b"summaries", embedder.encode(), *blocks)

    def derived(self, kind: str, *inputs: bytes) -> BlockKey:
        """For anything else that the model computes. The inputs must be all that decides it."""
        return self._key(b"derived", kind.encode(), *inputs)

    def prefix(self, context: bytes) -> BlockKey:
        """For another engine's block. No log refers to it, so its key tells the stores not to collect it."""
        return BlockKey(UNLOGGED + self._key(b"prefix", context)[SPACE_BYTES:])

    @property
    def mark(self) -> bytes:
        """What its keys begin with."""
        return self._digest[:SPACE_BYTES]

    def owns(self, key: BlockKey | None) -> bool:
        return key is not None and key.startswith(self.mark)

    @cached_property
    def _digest(self) -> bytes:
        return digest(*(field.encode() for field in astuple(self)))

    def _key(self, *parts: bytes) -> BlockKey:
        return BlockKey(self.mark + digest(self._digest, *parts)[: KEY_BYTES - SPACE_BYTES])


def behind(context: Context, key: BlockKey) -> Context:
    """The context of whatever comes after this block."""
    return Context(digest(context, key))


def digest(*parts: bytes) -> bytes:
    """A collision-resistant hash, in which no two ways of cutting the same bytes agree."""
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()
