"""A session without an engine. Its embeddings are all equal, so only words are matched."""

import numpy as np
import pytest

from evoke_dist.context.catalog import Catalog
from evoke_dist.context.planner import plan_view
from evoke_dist.context.queries import request_queries
from evoke_dist.context.standing import Standing
from evoke_dist.engine.generate.layout import Layout
from evoke_dist.engine.session.change import Change
from evoke_dist.engine.session.message import MessageFactory, joined
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.template import ChatTemplate
from evoke_dist.policies import Turn, make_policy
from evoke_dist.recall.index import SummaryIndex
from tests import tiny


class Planned:
    template = ChatTemplate("tiny", tiny.tokenizer())

    def __init__(self):
        self.transcript = Transcript()
        self.index = SummaryIndex(1)
        self.catalog = Catalog(Standing(np.zeros((1, 1), np.float32)))

    def message(self, role, text, name=None, is_call=False):
        message = MessageFactory(self.template, self.transcript.next_id).message(role, text, name)
        message.mark = b"mark" if is_call or role == "tool" else None
        for block in message.blocks:
            block.embedding = np.ones(1)
        return message

    def say(self, role, text, name=None, is_call=False):
        message = self.message(role, text, name, is_call)
        self.transcript.apply(Change(messages=[message]))
        self.index.add(message.blocks)
        if name:
            self.catalog.add(message)

    def add(self, text, name):
        self.say("user", text, name)

    def call(self, call, result=None):
        self.say("assistant", call, is_call=True)
        if result:
            self.say("tool", result)

    def shown(self, text, room_tokens, role="user", policy="evoke"):
        """The text of what is chosen. `view` then has the rest."""
        asked = self.message(role, text)
        layout = Layout(self.template, self.transcript, self.catalog, asked, 0, np.empty(0, np.int32))
        queries = request_queries(self.transcript, asked)
        found = self.index.search(queries, np.ones((len(queries), 1)), 2 * room_tokens)
        plan = make_policy(policy).plan(Turn(room_tokens, self.transcript.latest, lambda: found))
        self.view = plan_view(layout.request(found, room_tokens), plan)
        assert self.view.layout.tokens <= room_tokens
        return self.template.decode_prompt(joined(self.view.layout.conversation + self.view.layout.passages).tolist())


@pytest.fixture
def session():
    return Planned()


@pytest.fixture(scope="session")
def new_session():
    return Planned
