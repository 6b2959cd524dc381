"""Finds which sources a question refers to, by matching it against their names and first lines."""

from collections import defaultdict

from evoke_dist.blocks.summary import Summary
from evoke_dist.recall.terms import terms

_TITLE_CHARACTERS = 100
_MAX_TERM_SHARE = 0.25  # a word in a larger share of the headings does not identify a source
_MAX_SOURCES = 3


class Headings:
    def __init__(self) -> None:
        self._terms: dict[int, set[str]] = {}  # by message id
        self._sources = defaultdict[str, set[int]](set)

    def add(self, block: Summary) -> None:
        """Indexes the source's name and first line if this is its first block. Later blocks are ignored."""
        if block.source is not None and block.message not in self._terms:
            title = block.text.strip().partition("\n")[0][:_TITLE_CHARACTERS]
            self._terms[block.message] = {*terms(block.source), *terms(title)}
            for term in self._terms[block.message]:
                self._sources[term].add(block.message)

    def remove(self, message: int) -> None:
        for term in self._terms.pop(message, ()):
            self._sources[term].remove(message)

    def named_sources(self, question: str) -> tuple[set[int], str]:
        """Returns the ids of the sources that the question names, and the question without the words naming them."""
        scores, most = defaultdict[int, float](float), max(len(self._terms) * _MAX_TERM_SHARE, 1)
        for term in set(terms(question)) if len(self._terms) > 1 else ():
            if len(sources := self._sources.get(term, set())) <= most:
                for source in sources:
                    scores[source] += 1 / len(sources)
        top = max(scores.values(), default=0)
        named = {source for source, score in scores.items() if score > top - 1e-9}
        if not named or len(named) > _MAX_SOURCES:
            return set(), question
        naming = set.union(*(self._terms[source] for source in named))
        return named, " ".join(word for word in question.split() if naming.isdisjoint(terms(word)))
