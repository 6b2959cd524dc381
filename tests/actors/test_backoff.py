import asyncio

import pytest

from evoke_client.api.calls import Describe
from evoke_client.api.requests import SessionOptions
from evoke_client.errors import EvokeError, UnavailableError
from evoke_client.retries import Backoff
from evoke_dist.actors.engine_connection import EngineConnections
from evoke_dist.actors.protocol import Route


def attempts_until_it_gives_up(failure_times):
    backoff, number = Backoff(iter(failure_times).__next__), 0
    with pytest.raises(UnavailableError, match=r"the engine died; gave up after \d+ attempts"):
        for number, _ in enumerate(failure_times, 1):  # noqa: B007
            backoff.delay_after(UnavailableError("the engine died"))
    return number


def test_attempts_that_each_fail_slowly_come_to_an_end():
    assert attempts_until_it_gives_up(range(0, 100_000, 300)) == 5


def test_a_long_request_outlives_an_outage_and_has_all_its_patience_for_the_next():
    assert attempts_until_it_gives_up([*range(100), *range(5000, 6000)]) == 100 + 122


def test_the_wait_for_a_silent_engine_grows_with_the_requests_failures_and_not_with_the_engines():
    async def waits():
        connections, call = EngineConnections("nowhere"), Describe(SessionOptions("s"))
        for failures in (0, 0, 1, 2, 9, 0):
            with pytest.raises(EvokeError):
                await connections.to("engine").attempt(Route("engine", ""), call, "id", None, failures)
            yield connections._connections["engine"].patience_seconds

    async def collect():
        return [seconds async for seconds in waits()]

    assert asyncio.run(collect()) == [6, 6, 12, 24, 24, 6]
