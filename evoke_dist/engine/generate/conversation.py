"""What recalled turns need to be read rightly: their later corrections, their order and their dates."""

from collections.abc import Collection, Iterator, Sequence
from datetime import date
from itertools import islice

from evoke_dist.blocks.summary import Summary, adjacent_runs, count_tokens, look_alike, text_of
from evoke_dist.engine.session.message import Message
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.recall import queries
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.terms import terms

_DATED_RUNS = 3  # each costs a label, which is prefilled
_MAX_HOLDERS = 64
_MAX_MENTIONS = 3  # a word that more of the user's other statements have does not tie two of them together
_MAX_TURN_TOKENS = 128

Runs = list[list[Summary]]


class Corrections:
    """`ranks` orders the blocks for one question, the best first. A correction gets the rank of what it corrects."""

    def __init__(
        self, transcript: Transcript, index: SummaryIndex, asked_terms: Collection[str], ranks: dict[Summary, int]
    ) -> None:
        self._transcript, self._index, self._asked, self._ranks = transcript, index, set(asked_terms), ranks
        self.reasons: dict[Summary, str] = {}  # for the blocks that were added
        self.dated: list[Message] = []  # the turns that were put in time order

    def add_to(self, runs: Runs) -> Runs:
        """Puts the best recalled turns and what follows from them in time order, where the best one was."""
        turns = sorted(filter(self._is_on_topic, runs), key=self._rank)[:_DATED_RUNS]
        if not turns:
            return runs
        chosen, added = {block for run in turns for block in run}, list[Summary]()
        for run in turns:
            for blocks, reason in self._sequels(run):
                for block in blocks:
                    self._ranks[block] = min(self._rank(run), self._rank([block]))
                    if block not in chosen:
                        chosen.add(block)
                        added.append(block)
                        self.reasons[block] = reason
        ordered = sorted(turns + adjacent_runs(added), key=lambda run: run[0].id)
        self.dated = [self._transcript.messages[run[0].message] for run in ordered]
        others, at = [[block for block in run if block not in chosen] for run in runs], runs.index(turns[0])
        return [run for run in (*others[:at], *ordered, *others[at:]) if run]

    def _sequels(self, run: list[Summary]) -> Iterator[tuple[list[Summary], str]]:
        transcript, text = self._transcript, text_of(run)
        message = transcript.messages[run[0].message]
        answered = message.role == "assistant" or queries.is_question(text)
        if answered and (reply := transcript.reply_to(message)):
            yield reply.beginning, "it answers a recalled question"
        for following in islice((each for each in transcript.turns_after(message) if each.role == "user"), 1):
            is_short = count_tokens(following.blocks) <= _MAX_TURN_TOKENS
            if (
                is_short
                and (answered or queries.leans_back(following.text))
                and self._may_correct(following.blocks, text)
            ):
                yield following.blocks, "the user said it next"
        for passage in self._mentions(text, message):
            yield passage, "it may correct a recalled turn"

    def _mentions(self, text: str, message: Message) -> Runs:
        """The user's latest statements that share a rare word of the question with the text, or two other ones."""
        shared: dict[Summary, tuple[list[Summary], set[str]]] = {}
        for term in set(terms(text)):
            holders = self._index.passages_with(term, _MAX_HOLDERS)
            said = [each for each in holders if each[0].message != message.id and self._is_statement(each)]
            for passage in said if len(said) <= _MAX_MENTIONS else ():
                shared.setdefault(passage[0], (passage, set()))[1].add(term)
        tied = (passage for passage, common in shared.values() if len(common) > 1 or common & self._asked)
        later = [each for each in tied if each[0].message > message.id and self._may_correct(each, text)]
        return sorted(later, key=lambda passage: passage[0].id)[-_MAX_MENTIONS:]

    def _may_correct(self, blocks: list[Summary], text: str) -> bool:
        """A statement in the same wording, without a word that was asked for, is about another subject."""
        lacks_subject = self._asked.intersection(terms(text)).difference(terms(later := text_of(blocks)))
        return self._is_statement(blocks) and not (lacks_subject and look_alike(text, later))

    def _is_statement(self, blocks: list[Summary]) -> bool:
        is_own = bool(blocks) and blocks[0].role == "user" and self._is_turn(blocks[0])
        return is_own and not queries.is_question(blocks[-1].text)

    def _is_on_topic(self, run: list[Summary]) -> bool:
        """Whether the run is from a turn, and is the best match or has half of the question's words."""
        has_half = 2 * len(self._asked.intersection(terms(text_of(run)))) >= len(self._asked)
        return self._is_turn(run[0]) and (has_half or self._rank(run) == 0)

    def _is_turn(self, block: Summary) -> bool:
        """A user's text that got no reply is a document."""
        message = self._transcript.messages.get(block.message)
        return bool(message and message.name is None and (block.role != "user" or self._transcript.reply_to(message)))

    def _rank(self, run: Sequence[Summary]) -> int:
        return min(self._ranks.get(block, len(self._ranks)) for block in run)


def turn_labels(turns: Sequence[Message], asked: Message) -> dict[int, str]:
    """A label for each turn, by message id. It has the date whenever that changes, counting from today's.

    One turn of today needs no label.
    """
    labels, day = {}, _day(asked)
    if len(set(turns)) > 1 or any(_day(message) not in (day, None) for message in turns):
        for message in dict.fromkeys(turns):
            changed = day != (day := _day(message)) and day
            labels[message.id] = f"\nTurn {message.turn}{f', {changed}' if changed else ''}, {message.role}:\n"
    return labels


def _day(message: Message) -> str | None:
    return None if message.time is None else f"{(day := date.fromtimestamp(message.time)).day} {day:%B %Y}"
