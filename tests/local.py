"""A session on an engine in the test's own process."""

from evoke_dist.api.requests import Addition, Question, SessionOptions
from evoke_dist.engine.scheduler.call import Call


class LocalSession:
    def __init__(self, engine, options):
        self.engine, self.options = engine, options
        engine.open(options, Call())

    @classmethod
    def open(cls, engine, name, **options):
        return cls(engine, SessionOptions(name, **options))

    def add(self, text, *arguments, call=None, **named):
        return self.engine.add(self.options, Addition(text, *arguments, **named), call or Call())

    def ask(self, text, max_tokens=4, call=None, **named):
        return self.engine.ask(self.options, Question(text, max_tokens, **{"ignore_eos": True} | named), call or Call())

    def remove(self, name):
        self.engine.remove(self.options, name, Call())

    def release(self):
        self.engine.release(self.options, Call())

    def info(self):
        return self.engine.describe(self.options, Call())

    @property
    def inner(self):
        self.info()
        return self.engine.oversight.seats.sessions()[self.options.tenant, self.options.name]
