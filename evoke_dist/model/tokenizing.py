"""Tokenizes a text of any length in bounded memory."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from evoke_dist.blocks.keys import Tokens

_PIECE_CHARACTERS = 1 << 18
_OVERLAP_CHARACTERS = 2048


def tokenize(tokenizer: Tokenizer, text: str, with_start: bool = False) -> tuple[Tokens, NDArray[np.int64]]:
    """Returns the tokens, and each token's start and end offsets. With `with_start`, it adds the BOS token.

    A tokenizer needs about 200 times a text's size in memory, so a long text is tokenized in overlapping pieces.
    Consecutive pieces are joined at a token boundary that both have.
    """
    tokens, offsets = _tokenize_piece(tokenizer, text, 0, with_start)
    done, end = [], _PIECE_CHARACTERS
    while end < len(text):
        at = min(int(np.searchsorted(offsets[:, 1], end - _OVERLAP_CHARACTERS)), len(offsets) - 1)
        start = max(int(offsets[at, 1]), end - _OVERLAP_CHARACTERS) if at >= 0 else end
        later, later_offsets = _tokenize_piece(tokenizer, text, start, False)
        shared = np.intersect1d(offsets[:, 1], later_offsets[:, 1])
        boundary = shared[len(shared) // 2] if len(shared) else start
        done.append((tokens[offsets[:, 1] <= boundary], offsets[offsets[:, 1] <= boundary]))
        after = later_offsets[:, 1] > boundary
        tokens, offsets, end = later[after], later_offsets[after], start + _PIECE_CHARACTERS
    all_tokens, all_offsets = zip(*done, (tokens, offsets), strict=True)
    return np.concatenate(all_tokens), np.concatenate(all_offsets)


def _tokenize_piece(tokenizer: Tokenizer, text: str, start: int, with_start: bool) -> tuple[Tokens, NDArray[np.int64]]:
    # encode_batch releases the GIL, and encode does not.
    (encoded,) = tokenizer.encode_batch([text[start : start + _PIECE_CHARACTERS]], add_special_tokens=with_start)
    return np.array(encoded.ids, np.int32), np.array(encoded.offsets, np.int64).reshape(-1, 2) + start
