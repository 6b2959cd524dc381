import asyncio
import contextlib

import pytest

from evoke_client.errors import CrashError, EngineDiedError
from evoke_dist.actors.suspects import Crashes, Suspects


@pytest.mark.parametrize(("bystanders", "expected_crashes"), [(0, 2), (3, 3)])
@pytest.mark.parametrize("culprit_starts_first", [True, False])
def test_only_the_request_that_crashes_engines_is_refused(bystanders, expected_crashes, culprit_starts_first):
    suspects = Suspects()
    deaths = []

    async def request(is_culprit):
        crashes = Crashes()
        while True:
            with contextlib.suppress(EngineDiedError):
                async with suspects.turn(crashes), suspects.attempt(crashes, "engine"):
                    before = len(deaths)
                    await asyncio.sleep(0)
                    if is_culprit:
                        deaths.append("engine")
                    await asyncio.sleep(0)
                    if len(deaths) > before:
                        raise EngineDiedError("it died")
                    return "answered"
            await asyncio.sleep(0)

    async def run_all():
        roles = sorted([True] + [False] * bystanders, reverse=culprit_starts_first)
        outcomes = await asyncio.gather(*map(request, roles), return_exceptions=True)
        return outcomes.pop(roles.index(True)), outcomes

    refusal, others = asyncio.run(run_all())
    assert isinstance(refusal, CrashError)
    assert others == ["answered"] * bystanders
    assert len(deaths) == expected_crashes
