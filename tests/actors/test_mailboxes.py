"""A real engine's mailboxes, without Ray."""

import asyncio

from evoke_client.api.calls import Ask
from evoke_client.api.requests import Question
from evoke_client.errors import CancelledError, UnavailableError
from evoke_dist.actors import mailboxes
from evoke_dist.actors.mailboxes import Mailboxes
from evoke_dist.actors.protocol import Attempt, Route


def start(boxes, rig, id, max_tokens, mailbox="ours"):
    call, handles = Ask(rig.session(id).options, Question("Go on.", max_tokens, ignore_eos=True)), []
    attempt = Attempt(id, mailbox, id, Route("", ""), call, streams=True)
    if output := boxes.expect(attempt):
        handles.append(rig.engine.submit(call, output.emit))
        output.follow(handles[0])
    return handles


def test_one_poll_brings_the_output_of_all_of_a_clients_requests_and_of_no_other_clients(rig):
    async def run():
        boxes, texts, results, most = Mailboxes(), dict.fromkeys("abc", ""), {}, 0
        for id in texts:
            start(boxes, rig, id, 200)
        start(boxes, rig, "other", 5, "theirs")
        while len(results) < 3:
            news = await boxes.poll("ours", [id for id in texts if id not in results])
            most = max(most, len(news))
            for id, update in news.items():
                texts[id] += "".join(update.events)
                results |= {id: update.result.text} if update.done else {}
        assert (texts, most) == (results, 3)
        assert isinstance((await boxes.poll("ours", ["forgotten"]))["forgotten"].error, UnavailableError)

    asyncio.run(run())


def test_a_request_stops_if_it_is_cancelled_early_or_late_or_its_client_stops_polling(rig, monkeypatch):
    async def run():
        await (boxes := Mailboxes()).cancel("ours", "early")
        assert not start(boxes, rig, "early", 10**6)
        handles = start(boxes, rig, "late", 10**6) + start(boxes, rig, "abandoned", 10**6)
        await boxes.cancel("ours", "late")
        monkeypatch.setattr(mailboxes, "_ABANDONED_SECONDS", 0)
        boxes.drop_abandoned()
        assert [type(handle.future.exception(30)) for handle in handles] == [CancelledError] * 2

    asyncio.run(run())
