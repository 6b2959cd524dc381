"""One session's prefetching: it follows the conversation, and takes hints."""

from collections.abc import Iterable, Sequence

from evoke_dist.blocks.summary import Match, Summary, leading
from evoke_dist.engine.kv.manager import Runtime
from evoke_dist.engine.scheduler.page_pool import Account
from evoke_dist.engine.session.message import Message
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.predictor import Predictor

MATCHES = 64
STAGED_BLOCKS = 48
_LONGEST_HINT_CHARACTERS = 2000


class Foresight:
    def __init__(self, runtime: Runtime, account: Account, transcript: Transcript, index: SummaryIndex) -> None:
        self._runner, self._prefetcher = runtime.runner, runtime.backing.prefetcher
        self._account, self._transcript, self._index = account, transcript, index
        self._predictor = Predictor()

    def follow(self, matches: Sequence[Match], *said: Message) -> None:
        """After a turn: what its question matched, and the messages that have not been searched for."""
        if not self._prefetcher.limit_bytes or self._account.hot_tokens >= self._transcript.tokens:
            return
        if folded := self._transcript.folded:  # a token policy's next turn needs one of its caches
            caches = {cache.span: cache for cache in folded.caches if cache.keys[0] not in self._account.blocks}
            fitting = leading(caches, self._prefetcher.limit_bytes // self._runner.token_bytes * 9 // 10)
            self._prefetcher.wish(id(self), [key for span in fitting for key in caches[span].keys])
            if not matches:
                return
        if matches:
            self._predictor.observe(matches[:MATCHES])
        for message in said:
            for block in message.blocks[-1:]:
                assert block.embedding is not None
                found = self._index.search(message.text[-_LONGEST_HINT_CHARACTERS:], block.embedding, MATCHES)
                self._predictor.observe([match for match in found if match.block.message != message.id])
        self._stage(self._predictor.likeliest(self._transcript.spans)[:STAGED_BLOCKS])

    def hint(self, text_or_name: str) -> None:
        if source := self._transcript.named.get(text_or_name):
            return self._stage(source.spans)
        text = text_or_name[-_LONGEST_HINT_CHARACTERS:]
        self._stage(match.block for match in self._index.search(text, self._runner.embed([text])[0], STAGED_BLOCKS))

    def _stage(self, blocks: Iterable[Summary]) -> None:
        not_hot = (block for block in blocks if block.key not in self._account.blocks)
        wanted = leading(not_hot, self._prefetcher.limit_bytes // self._runner.token_bytes)
        self._prefetcher.wish(id(self), [block.key for block in wanted if block.key])
