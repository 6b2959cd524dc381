"""A session's time to live."""

import time

import pytest

from evoke_client.api.requests import SessionOptions
from evoke_client.errors import InputError
from evoke_dist.api.internal import Erase, Settle
from evoke_dist.store import survey


def test_a_session_is_erased_only_after_it_has_not_changed_for_its_time_to_live(rig, monkeypatch):
    def expired_after(seconds):
        monkeypatch.setattr(time, "time", lambda: start + seconds)
        return [log.name for log in survey.expired_logs(rig.pool.members, time.time())]

    def sweep():
        for name in names:
            rig.engine.submit(Erase(SessionOptions(name), if_expired=True)).result()
        return survey.session_names(rig.pool.members, "default")

    start, names = time.time(), ["brief", "lasting", "reprieved"]
    session = rig.session("brief", ttl_seconds=1000)
    rig.session("lasting")
    rig.session("reprieved", ttl_seconds=1000)
    rig.session("reprieved", ttl_seconds=0)
    assert expired_after(900) == []
    session.add("A change.", "source")
    session.remove("source")
    session.call(Settle)  # a compaction and a takeover keep the time
    session.release()
    rig.pool.open_log("default", "brief")
    assert expired_after(1800) == [] and sweep() == names
    assert expired_after(2000) == ["brief"] and sweep() == ["lasting", "reprieved"]
    with pytest.raises(InputError, match="ttl_seconds"):
        SessionOptions("s", ttl_seconds=-1)
