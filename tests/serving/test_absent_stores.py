"""Chats while two of three stores are absent."""

import dataclasses

from evoke_dist.store.membership import Membership
from tests.serving.test_openai import said


def test_chats_without_a_name_go_on_in_new_sessions_and_a_named_one_is_refused(serve):
    served = serve()
    first = served.chat(said("Is this kept?"))
    addresses = served.rig.pool.members.roster.addresses
    stores = (*addresses, "absent", "gone")
    membership = Membership(5, stores, 2, settled=stores, replicas=2).with_interim(addresses)
    served.rig.pool.update(dataclasses.replace(membership.roster(addresses), is_interim_saved=True))
    served.rig.engine.open_sessions.close(("default", first.evoke["session"]))

    history = ["Is this kept?", first.choices[0].message.content, "And now?"]
    second = served.chat(said(*history))
    third = served.chat(said(*history, second.choices[0].message.content, "Still?"))
    other = served.chat(said("Something else."))
    names = [reply.evoke["session"] for reply in (second, third, other)]
    assert names[0] == names[1] != names[2] and all(name.endswith(membership.interim.suffix) for name in names)
    assert third.usage.prompt_tokens > second.usage.prompt_tokens > first.usage.prompt_tokens

    body = {"messages": said("Hello."), "max_tokens": 2}
    refused = served.http.post("/v1/chat/completions", json=body, headers={"X-Evoke-Session": "mine"})
    assert refused.status_code == 503 and "2 of its 3 stores are absent" in refused.text
