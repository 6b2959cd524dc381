"""Tells the caller how much of a text has been read."""

from dataclasses import dataclass

from evoke_client.api.results import Progress
from evoke_dist.engine.scheduler.needs import Emit


@dataclass
class ReadProgress:
    name: str | None
    total_tokens: int
    done_tokens: int = 0

    async def advance(self, tokens: int) -> None:
        self.done_tokens += tokens
        await Emit(Progress(f"Reading {self.name or 'the text'}", self.done_tokens, self.total_tokens))
