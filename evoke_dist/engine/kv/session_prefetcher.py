"""Chooses which of a session's blocks to prefetch: from its latest turns, or from the caller's hint."""

from collections.abc import Iterable, Sequence

from evoke_dist.blocks.summary import Match, Summary, take_fitting
from evoke_dist.context.messages import Message
from evoke_dist.engine.kv.prefetcher import Prefetcher
from evoke_dist.engine.scheduler.needs import Lane, Offload, embed
from evoke_dist.engine.scheduler.page_pool import Account
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.recall.index import Query, SummaryIndex
from evoke_dist.recall.predictor import Predictor

MATCHES = 64
MATCH_TOKENS = 2048
STAGED_BLOCKS = 48
_MAX_QUERY_CHARACTERS = 2000


class SessionPrefetcher:
    def __init__(
        self, prefetcher: Prefetcher, token_bytes: int, account: Account, transcript: Transcript, index: SummaryIndex
    ) -> None:
        self._prefetcher, self._buffer_tokens = prefetcher, prefetcher.limit_bytes // token_bytes
        self._account, self._transcript, self._index = account, transcript, index
        self._predictor = Predictor()

    async def after_turn(self, matches: Sequence[Match], unsearched: Sequence[Message]) -> None:
        """`matches` are those of the turn's question. The messages have not been searched for yet."""
        if not self._buffer_tokens or self._account.hot_tokens >= self._transcript.tokens:
            return
        if folded := self._transcript.folded:  # a token policy's next turn needs one of its caches
            caches = {cache.span: cache for cache in folded.caches if cache.keys[0] not in self._account.blocks}
            fitting = take_fitting(caches, self._buffer_tokens * 9 // 10)
            self._prefetcher.want(id(self), [key for span in fitting for key in caches[span].keys])
            if not matches:
                return
        self._stage(await Offload(Lane.CPU, lambda: self._predict(matches, unsearched)))

    async def hint(self, text_or_name: str) -> None:
        if source := self._transcript.named.get(text_or_name):
            return self._stage(source.spans)
        query = Query(text_or_name[-_MAX_QUERY_CHARACTERS:])
        embeddings = await embed([query.text], is_query=True)
        found = await Offload(Lane.CPU, lambda: self._index.search([query], embeddings, MATCH_TOKENS))
        self._stage(match.block for match in found[:STAGED_BLOCKS])

    async def discard(self, keys: Iterable[bytes]) -> None:
        await Offload(Lane.STORE, lambda: self._prefetcher.discard(set(keys).__contains__), abandonable=True)

    def _predict(self, matches: Sequence[Match], unsearched: Sequence[Message]) -> list[Summary]:
        if matches:
            self._predictor.observe(matches[:MATCHES])
        for message in unsearched:
            for block in message.blocks[-1:]:
                assert block.embedding is not None
                query = Query(message.text[-_MAX_QUERY_CHARACTERS:])
                found = self._index.search([query], block.embedding[None], MATCH_TOKENS)[:MATCHES]
                self._predictor.observe([match for match in found if match.block.message != message.id])
        return self._predictor.likeliest(self._transcript.spans)[:STAGED_BLOCKS]

    def _stage(self, blocks: Iterable[Summary]) -> None:
        wanted = take_fitting((block for block in blocks if block.key not in self._account.blocks), self._buffer_tokens)
        self._prefetcher.want(id(self), [block.key for block in wanted if block.key])
