"""A session on an engine in the test's own process."""

from evoke_client.api import calls
from evoke_client.api.requests import Addition, Question, SessionOptions
from evoke_dist.engine.scheduler.request import RequestInfo


class LocalSession:
    def __init__(self, engine, name, **options):
        self.engine, self.options = engine, SessionOptions(name, **options)
        self.call(calls.Open)

    def submit(self, kind, *arguments, emit=lambda _: None, request_id=None):
        return self.engine.submit(kind(self.options, *arguments), emit, request_id and RequestInfo(request_id))

    def call(self, kind, *arguments, **named):
        return self.submit(kind, *arguments, **named).result()

    def add(self, text, *arguments, request_id=None, progress=None, **named):
        return self.call(calls.Add, Addition(text, *arguments, **named), request_id=request_id)

    def start_asking(self, text, max_tokens=4, emit=lambda _: None, request_id=None, **named):
        question = Question(text, max_tokens, **{"ignore_eos": True} | named)
        return self.submit(calls.Ask, question, emit=emit, request_id=request_id)

    def ask(self, *arguments, **named):
        return self.start_asking(*arguments, **named).result()

    def remove(self, name):
        self.call(calls.Remove, name)

    def files(self):
        return self.call(calls.ListFiles)

    def release(self):
        self.call(calls.Release)

    def info(self):
        return self.call(calls.Describe)

    @property
    def inner(self):
        self.info()
        return self.engine.open_sessions.sessions[self.options.tenant, self.options.name]
