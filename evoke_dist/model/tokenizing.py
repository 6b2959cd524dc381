"""Tokenizes a text of any length in bounded memory."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from evoke_dist.blocks.keys import Tokens

_PIECE_CHARACTERS = 1 << 18
_OVERLAP_CHARACTERS = 2048


def tokenized(tokenizer: Tokenizer, text: str, with_start: bool = False) -> tuple[Tokens, NDArray[np.int64]]:
    """Its tokens, and each one's start and end.

    A long text goes in pieces, since a tokenizer takes some 200 times a text's size in memory. Each piece
    begins well before the last one's end, and they are joined at a token on which both agree.
    """
    tokens, offsets = _piece(tokenizer, text, 0, with_start)
    done, end = [], _PIECE_CHARACTERS
    while end < len(text):
        at = min(int(np.searchsorted(offsets[:, 1], end - _OVERLAP_CHARACTERS)), len(offsets) - 1)
        start = max(int(offsets[at, 1]), end - _OVERLAP_CHARACTERS) if at >= 0 else end
        later, places = _piece(tokenizer, text, start, False)
        shared = np.intersect1d(offsets[:, 1], places[:, 1])
        joint = shared[len(shared) // 2] if len(shared) else start
        done.append((tokens[offsets[:, 1] <= joint], offsets[offsets[:, 1] <= joint]))
        tokens, offsets, end = later[places[:, 1] > joint], places[places[:, 1] > joint], start + _PIECE_CHARACTERS
    all_tokens, all_offsets = zip(*done, (tokens, offsets), strict=True)
    return np.concatenate(all_tokens), np.concatenate(all_offsets)


def _piece(tokenizer: Tokenizer, text: str, start: int, with_start: bool) -> tuple[Tokens, NDArray[np.int64]]:
    # Unlike encode, encode_batch lets other threads run.
    (encoded,) = tokenizer.encode_batch([text[start : start + _PIECE_CHARACTERS]], add_special_tokens=with_start)
    return np.array(encoded.ids, np.int32), np.array(encoded.offsets, np.int64).reshape(-1, 2) + start
