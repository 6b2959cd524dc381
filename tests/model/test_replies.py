import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoke_dist.model.replies import ReplyParser, parse_reply

ARGUMENTS = r'{"city": "O\"s}l\\o{", "days": {"n": [1]}}'
QWEN = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
LLAMA = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
MISTRAL = f'{{"name": "weather", "arguments": {ARGUMENTS}, "id": "abc123456"}}'
CASES = [
    (f"Let me look.\n{QWEN}\n{QWEN}", "Let me look.", 2),
    (f"<think>\nHmm {QWEN}\n</think>\n\n{QWEN}", "", 1),
    (f"weather{ARGUMENTS}weather[ARGS]{ARGUMENTS}", "", 2),
    (f"{LLAMA}; {LLAMA}", "", 2),
    (f" [{MISTRAL}, {MISTRAL}]", "", 2),
    (f'{{"type": "function", {LLAMA[1:]}', "", 1),
    (f'{QWEN}<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>', "", 2),
    ('{"name": "Oslo"}', '{"name": "Oslo"}', 0),
    (QWEN.replace("weather", "other"), QWEN.replace("weather", "other"), 0),
    (QWEN[:30], QWEN[:30], 0),
    ("[1] says <tool so. ", "[1] says <tool so. ", 0),
    ("<thin", "<thin", 0),
    ("<think>Cut off", "", 0),
]


@pytest.mark.parametrize(("text", "content", "count"), CASES)
@given(cuts=st.sets(st.integers(0, 200), max_size=40))
def test_a_reply_is_split_alike_whole_and_in_any_pieces(text, content, count, cuts):
    assert parse_reply(text, ["weather"]) == (content, [("weather", ARGUMENTS)] * count)
    parser = ReplyParser(["weather"])
    deltas = [it for start, end in itertools.pairwise([0, *sorted(cuts), None]) for it in parser.feed(text[start:end])]
    deltas += parser.finish()
    joined = {kind: "".join(it.text for it in deltas if it.kind == kind) for kind in ("content", "call", "arguments")}
    assert joined == {"content": content, "call": "weather" * count, "arguments": ARGUMENTS * count}


def test_a_json_answer_and_a_calls_arguments_do_not_wait_for_the_end():
    assert ReplyParser(["weather"]).feed('{"city": "Os') == [("content", '{"city": "Os')]
    assert ReplyParser(["weather"]).feed(QWEN[:48]) == [("call", "weather"), ("arguments", ARGUMENTS[:3])]


def test_a_call_that_is_cut_off_is_text_unless_it_was_streamed():
    assert parse_reply(QWEN[:50], ["weather"]) == (QWEN[:50], [])
