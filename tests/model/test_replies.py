import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evoke_dist.model.replies import ReplyParser, parse_reply

NAMES = ["weather", "weather_map"]
ARGUMENTS = r'{"city": "O\"s}l\\o{", "days": {"n": [1]}}'
QWEN = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
LLAMA = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
MISTRAL = f'{{"name": "weather", "arguments": {ARGUMENTS}, "id": "abc123456"}}'
UNKNOWN = QWEN.replace("weather", "other")
CASES = [
    (f"Let me look.\n{QWEN}\n{QWEN}", "Let me look.", 2),
    (f"{QWEN}\nPlease wait.", "Please wait.", 1),
    (f"First.\n{QWEN}\n\nThen.\n{QWEN} Done.\n", "First.\nThen.\nDone.", 2),
    (f"<think>\nHmm {QWEN}\n</think>\n\n{QWEN}", "", 1),
    (f"weather{ARGUMENTS}weather[ARGS]{ARGUMENTS}", "", 2),
    (f"{LLAMA}; {LLAMA}", "", 2),
    (f" [{MISTRAL}, {MISTRAL}]", "", 2),
    (f'{{"type": "function", {LLAMA[1:]}', "", 1),
    (f'{QWEN}<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>', "", 2),
    (f"Write <tool_call> tags. {QWEN}", "Write <tool_call> tags.", 1),
    (f"{UNKNOWN}\n{QWEN}", UNKNOWN, 1),
    (QWEN[:-4], "", 1),
    ('{"name": "Oslo"}', '{"name": "Oslo"}', 0),
    (QWEN[:30], QWEN[:30], 0),
    ("[1] says <tool so. ", "[1] says <tool so. ", 0),
    ("<thin", "<thin", 0),
    ("<think>Cut off", "", 0),
]
FRAGMENTS = [
    *(QWEN, LLAMA, MISTRAL, ARGUMENTS, UNKNOWN, "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"),
    *('{"name": "weather_map", "arguments": ', '{"arguments": {}, ', '"name": "weather"', "weather", "[ARGS]", "Hi."),
    *' \n{}[]",;\\<é',
]
WHOLE = st.sampled_from(FRAGMENTS)
CUT = st.builds(lambda text, length: text[:length], WHOLE, st.integers(1, 90))
REPLIES = st.lists(WHOLE | CUT, max_size=8).map("".join)
CUTS = st.sets(st.integers(0, 300), max_size=40)


def parsed(pieces):
    parser = ReplyParser(NAMES)
    deltas = [delta for piece in pieces[:-1] for delta in parser.feed(piece)] + parser.finish(pieces[-1])
    runs = itertools.groupby(deltas, lambda delta: delta.kind)
    return [(kind, "".join(delta.text for delta in run)) for kind, run in runs], parser.is_call_cut


@pytest.mark.parametrize(("text", "content", "count"), CASES)
def test_a_reply_is_split_into_content_and_calls(text, content, count):
    assert parse_reply(text, NAMES) == (content, [("weather", ARGUMENTS)] * count)
    assert parsed([*text, ""]) == parsed([text])


@settings(max_examples=600)
@given(REPLIES, CUTS)
def test_any_split_of_any_reply_is_parsed_as_the_whole(text, cuts):
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert parsed(pieces) == parsed([*text, ""]) == parsed([text])


def test_a_json_answer_and_a_calls_arguments_do_not_wait_for_the_end():
    assert ReplyParser(NAMES).feed('{"city": "Os') == [("content", '{"city": "Os')]
    assert ReplyParser(NAMES).feed(QWEN[:48]) == [("call", "weather"), ("arguments", ARGUMENTS[:3])]


def test_a_call_that_is_cut_has_its_arguments_so_far_and_is_marked():
    assert parsed([QWEN[:50]]) == ([("call", "weather"), ("arguments", ARGUMENTS[:5])], True)


def test_a_line_break_in_an_argument_is_escaped():
    _, [(_, arguments)] = parse_reply('weather{"text": "a\n\tb",\n"n": 1}', NAMES)
    assert json.loads(arguments) == {"text": "a\n\tb", "n": 1}
