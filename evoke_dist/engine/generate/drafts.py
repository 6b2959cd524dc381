"""Guesses a reply's next tokens by prompt lookup: what followed its last tokens earlier in the working set."""

import numpy as np

from evoke_dist.blocks.keys import Tokens


def draft(text: Tokens, most_tokens: int) -> list[int]:
    """Continues the latest of the longest earlier matches of the text's end.

    Each drafted token adds a row to a step, and short matches are mostly chance. So a match of one token drafts
    nothing, one of two drafts one token, and each further token of the match drafts two more.
    """
    ends, best, matched = np.flatnonzero(text[:-1] == text[-1]), 0, 0
    while len(ends) and matched < most_tokens + 2:
        best, matched = int(ends[-1]), matched + 1
        ends = ends[ends >= matched]
        ends = ends[text[ends - matched] == text[-1 - matched]]
    return list(text[best + 1 :][: max(min(2 * matched - 3, most_tokens), 0)].tolist())
