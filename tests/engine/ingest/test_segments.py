"""What each chunk of a long document attends to while it is prefilled."""

import pytest

from evoke_dist.bench import corpus
from evoke_dist.bench.quality import structured
from evoke_dist.blocks.summary import count_tokens, text_of
from evoke_dist.engine.ingest.segments import segments, window_for
from evoke_dist.engine.session.message import MessageFactory
from evoke_dist.model.template import ChatTemplate
from tests import tiny

FILES = {file.name: file.text for file in structured.files(seed=5, questions=1)}


def chunks(text, name, room_tokens=512):
    template = ChatTemplate("tiny", tiny.tokenizer())
    message = MessageFactory(template, 0).message("user", text, name)
    found = [
        (each, *pair) for each in segments(message, template.preamble(None), room_tokens) for pair in each.chunks()
    ]
    assert [span for _, _, chunk in found for span in chunk if not span.framing] == message.blocks
    assert all(count_tokens(each.sinks + context + chunk) <= room_tokens for each, context, chunk in found)
    return [(text_of(context), text_of(chunk)) for _, context, chunk in found]


@pytest.mark.parametrize("room_tokens", [128, 512])
def test_every_row_is_prefilled_under_the_tables_header(room_tokens):
    header = FILES["staff.csv"].partition("\n")[0]
    assert all(header in context + chunk for context, chunk in chunks(FILES["staff.csv"], "staff.csv", room_tokens))


def test_a_function_is_prefilled_without_the_one_before_that_looks_like_it():
    starts = [context for context, chunk in chunks(FILES["mirror.py"], "mirror.py") if chunk.strip().startswith("def")]
    assert len(starts) >= 25 and not any(starts)


def test_running_text_is_prefilled_after_the_text_before_it():
    text = " ".join(tiny.text(1500).split())
    assert all(context for context, _ in chunks(text, "prose.txt")[1:])


def test_in_a_wide_window_every_chunk_follows_nearly_a_window_of_text():
    template = ChatTemplate("tiny", tiny.tokenizer())
    message = MessageFactory(template, 0).message("user", corpus.prose(0, 40_000, lambda text: len(text) // 2))
    found = segments(message, template.preamble(None), window_for(2048, 2000))
    contexts = [count_tokens(context) for each in found for context, chunk in each.chunks() if not chunk[-1].framing]
    assert len(found) > 1 and min(contexts[10:]) > 1400
    assert sum(count_tokens(each.overlap) for each in found) < 0.2 * message.tokens
