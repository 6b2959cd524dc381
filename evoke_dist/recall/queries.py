"""Finding the question in a message too long to be one, and searching for several at once."""

import dataclasses
import re

from evoke_dist.blocks.summary import Match, Summary

_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n")


def queries_at_ends(head: str, tail: str) -> list[str]:
    """The tail's last question and the head's first; if neither asks one, the last and the first sentence."""
    ends = [[each.strip() for each in _SENTENCE_BREAK.split(text) if each.strip()] for text in (tail, head)]
    ends[0].reverse()
    asking = [[sentence for sentence in end if sentence.endswith(("?", "\uff1f"))] for end in ends]
    return [sentences[0] for sentences in (asking if any(asking) else ends) if sentences] or [tail]


def merged(searches: list[list[Match]]) -> list[Match]:
    """One ranking, in which every search's best match stands level with the first search's."""
    first, *others = searches
    best: dict[Summary, Match] = {match.block: match for match in first}
    for matches in others:
        for match in matches if first and matches[0].score > 0 else ():
            score = match.score / matches[0].score * first[0].score
            if match.block not in best or score > best[match.block].score:
                best[match.block] = dataclasses.replace(match, score=score)
    return sorted(best.values(), key=lambda match: -match.score)
