import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from evoke_dist.model.detokenizer import Detokenizer
from evoke_dist.model.replies import ReasoningSplitter
from tests import tiny

BYTE_FALLBACK = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
BYTE_FALLBACK.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
BYTE_LEVEL = tiny.tokenizer().backend_tokenizer


def streamed(tokenizer, tokens, stops=(), reasoning=None):
    stream = Detokenizer(tokenizer, tuple(stops), reasoning=reasoning)
    return [stream.push(token) for token in tokens if not stream.stopped] + [stream.finish()]


@given(st.text("ab é🙂", max_size=20), st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=2))
def test_pieces_add_up_to_the_text_before_the_first_stop_string(text, stops):
    seen = next((text[:end] for end in range(len(text)) if any(stop in text[:end] for stop in stops)), text)
    expected = text[: min((seen.find(s) for s in stops if s in seen), default=None)]
    assert "".join(streamed(BYTE_FALLBACK, text.encode(), stops)) == expected


@given(st.lists(st.integers(0, 300), max_size=30))
def test_any_tokens_stream_as_they_decode_at_once(tokens):
    assert "".join(streamed(BYTE_LEVEL, tokens)) == BYTE_LEVEL.decode(tokens)


def test_an_invalid_byte_after_a_character_made_of_bytes_does_not_fail_the_reply():
    tokenizer = Tokenizer.from_str(BYTE_FALLBACK.to_str())
    tokenizer.add_tokens(["word"])
    assert "".join(streamed(tokenizer, [*"é".encode(), 0xFF, 256, 256])) == "é\ufffdwordword"


def test_a_stop_string_ends_a_reply(rig):
    session = rig.session()
    whole = session.ask("Hi", 30, remember=False).text
    stop = next(whole[at : at + 3] for at in range(10, len(whole)) if whole[at : at + 3].isascii())
    reply = session.ask("Hi", 30, stop=(stop,))
    assert (reply.text, reply.finish_reason) == (whole[: whole.index(stop)], "stop")


@pytest.mark.parametrize(
    ("opened", "text", "kept"),
    [
        ("", "<think>One.\nTwo <3</think>\n\nYes.\nNo.", "<think>One.\nTwo <3</think>\n\nYes."),
        ("<think>", "One.\nTwo.</think>Yes <3", "One.\nTwo.</think>Yes "),
        ("<think>", "Never\nclosed", "Never\nclosed"),
        ("", "\nNo reasoning", ""),
        ("", "<thi", ""),
    ],
)
def test_stop_strings_apply_only_after_the_reasoning(opened, text, kept):
    for tokenizer, tokens in ((BYTE_FALLBACK, text.encode()), (BYTE_LEVEL, BYTE_LEVEL.encode(text).ids)):
        assert "".join(streamed(tokenizer, tokens, ["\n", "<"], ReasoningSplitter(opened))) == kept
