"""Reads a new version of a source. What has not changed keeps the old version's KV."""

from collections.abc import Iterator

from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.context.messages import Message
from evoke_dist.engine.ingest.progress import ReadProgress
from evoke_dist.engine.ingest.segments import Segment
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, parts
from evoke_dist.engine.kv.working_set import working_set

_SAME_BLOCKS_BEFORE = 3  # so the few blocks after a change, which depend on it most, are read again too


def unchanged_blocks(kv: KVManager, old: Message, new: Message) -> dict[Summary, Summary]:
    """The old block for each new one that has the same text, after the same text and under the same headers.

    It is empty if most of the text has changed. Read as a new one, the text's KV can be shared.
    """
    wide = zip(_surroundings(old), old.blocks[: old.wide_blocks], strict=False)
    stored = {text: block for text, block in wide if kv.space.owns(block.key)}
    same = {block: stored[text] for text, block in zip(_surroundings(new), new.blocks, strict=True) if text in stored}
    return same if 2 * count_tokens(same) > count_tokens(new.blocks) else {}


async def read_changes(kv: KVManager, whole: Segment, same: dict[Summary, Summary], progress: ReadProgress) -> None:
    """Prefills each run of changed spans after the stored KV of the window before it. `whole` has all the spans."""
    for block, old in same.items():
        block.key = old.key
        block.embedding = old.embedding
    kv.reused += [block.key for block in same if block.key]
    for context, chunk in whole.chunks():
        changed = [at for at, span in enumerate(chunk) if span not in same]
        if changed:
            shown = context + chunk[: changed[-1] + 1]
            with working_set(kv) as window:
                await window.extend(parts(whole.sinks, Origin.IN_PLACE))
                placed = parts(shown, Origin.STORED)
                fresh = [placed[len(context) + at] for at in changed]
                for part in fresh:
                    part.origin = Origin.FRESH
                await window.extend(placed)
                await kv.save(fresh)
        await progress.advance(count_tokens(span for span in chunk if not span.framing))


def _surroundings(message: Message) -> Iterator[tuple[bytes, ...]]:
    texts = [block.tokens.tobytes() for block in message.blocks]
    for at, block in enumerate(message.blocks):
        headers = (texts[id - message.blocks[0].id] for id in block.place.headers)
        yield *headers, b"", *texts[max(at - _SAME_BLOCKS_BEFORE, 0) : at + 1]
