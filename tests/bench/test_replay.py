"""The steps that `evoke bench agents` sends."""

import pytest

from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage, ToolCall
from evoke_dist.bench.context.data import Run
from evoke_dist.bench.peers.replay import Replay
from evoke_dist.model.template import ChatTemplate
from tests import tiny

BUDGET = 600


@pytest.fixture(scope="module")
def replay():
    return Replay(ChatTemplate("tiny", tiny.tokenizer()), BUDGET)


def recorded(*result_words):
    messages = [ChatMessage("system", "Weigh crates."), ChatMessage("user", "Begin.")]
    for number, words in enumerate(result_words):
        messages.append(ChatMessage("assistant", "", calls=(ToolCall(str(number), "weigh", "{}"),)))
        messages.append(ChatMessage("tool", f"Crate {number}:" + " the" * words, call_id=str(number)))
    return Run([*messages, ChatMessage("assistant", "Done.")], {len(messages): ["Crate 0"]})


def test_the_peer_gets_the_newest_messages_that_fit_with_the_reply_and_none_comes_back(replay):
    short, long = recorded(10), recorded(150, 150, 150, 900, 5, 5)
    (agent,) = replay.agents([short, long], 1, 4)
    assert [len(step.messages) for step in (agent.warm_up, *agent.steps)] == [6, 8, 10, 12, 14]
    shown = [[number for number in range(6) if f"Crate {number}:" in step.truncated] for step in agent.steps]
    assert shown == [[1, 2], [3], [4], [4, 5]]
    sizes = [len(replay.template.rendered_tokens(step.truncated)) + step.reply_tokens for step in agent.steps]
    assert max(sizes) < BUDGET < sizes[1] + 16
    assert all("Weigh crates." in step.truncated for step in agent.steps)
    assert agent.steps[-1].reply_tokens == len(tiny.tokenizer().encode("Done.")) + 1
    assert [step.needs for step in agent.steps] == [[], [], [], ["Crate 0"]]


def test_too_few_long_runs_are_refused(replay):
    with pytest.raises(InputError, match="only 1 of the runs have 1 steps over a budget of 600"):
        replay.agents([recorded(10), recorded(900)], 2, 1)
