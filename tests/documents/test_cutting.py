from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.session.message import MessageFactory, joined
from evoke_dist.model.template import ChatTemplate
from tests import tiny


@pytest.fixture(scope="module")
def template():
    return ChatTemplate("tiny", tiny.tokenizer())


def segments(template, text):
    message = MessageFactory(template, 0).message("user", text)
    return [tuple(joined(message.blocks[a:b])) for a, b in pairwise([*message.segment_starts, len(message.blocks)])]


@given(st.lists(st.sampled_from(["word", " ", ". Next", "\n", "\n\n", "漢字", "🙂", "é", "x" * 90]), max_size=150))
@example(["🙂"] * 150)
def test_blocks_are_bounded_whole_characters_that_add_up_to_the_text(template, pieces):
    text = "Start" + "".join(pieces)
    blocks = MessageFactory(template, 0).message("user", text).blocks
    assert all(0 < len(block) <= BLOCK_TOKENS for block in blocks)
    assert "".join(block.text for block in blocks) == text
    assert [template.decode(block.tokens.tolist()) for block in blocks] == [block.text for block in blocks]


@pytest.mark.parametrize("unit", ["\n", " ", ".", "\n ", "7", "\u6f22", "\U0001f469\u200d\U0001f52c", "word "])
def test_a_very_long_run_of_anything_is_cut_whole(template, unit):
    text = f"Start{unit * (100_000 // len(unit.encode()))}End"
    blocks = MessageFactory(template, 0).message("user", text).blocks
    assert max(map(len, blocks)) <= BLOCK_TOKENS
    assert "".join(block.text for block in blocks) == text == template.decode(joined(blocks).tolist())


def test_blocks_end_at_paragraphs_where_they_can(template):
    text = "".join(f"The object number {n} is a value. It has a type and a name.\n\n" for n in range(30))
    assert all(block.text.endswith("name.\n\n") for block in MessageFactory(template, 0).message("user", text).blocks)


def test_a_heading_has_its_own_block_and_the_blocks_under_it_know_it(template):
    text = "# Pumps\n\n## Ash\n\nIts filter is the small one.\n\n## Elm\n\nIts filter is the large one.\n"
    blocks = {block.id: block for block in MessageFactory(template, 0).message("user", text, "pumps.md").blocks}
    place = next(block.place for block in blocks.values() if "large" in block.text)
    assert [blocks[id].text.strip("# \n") for id in place.headers] == list(place.titles) == ["Pumps", "Elm"]
    assert (place.first_line, place.last_line, place.is_header) == (9, 9, False)


def test_an_edit_changes_only_the_segments_near_it(template):
    text = tiny.text(50_000)
    before = segments(template, text)
    assert 1000 < sum(map(len, before)) / len(before) < 4000
    for at in range(5000, len(text), 30_000):
        after = segments(template, f"{text[:at]} A new sentence, which shifts all that follows it. {text[at + 20 :]}")
        assert sum(len(segment) for segment in after if segment not in before) < 7000


def test_text_without_any_break_is_still_cut_into_bounded_segments(template):
    assert max(map(len, segments(template, "zq" * 10_000))) <= 4096
