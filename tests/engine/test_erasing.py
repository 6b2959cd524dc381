"""What a session deletes or removes is served no more, and leaves no byte in the data folder."""

import pytest

from evoke_client.api import calls
from evoke_client.api.requests import Addition, Question, SessionOptions
from evoke_client.errors import CancelledError, EvokeError, NotFoundError, UnavailableError
from evoke_dist.api import internal
from evoke_dist.engine.inspector import EngineInspector
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.store import survey
from evoke_dist.store.disk import database
from evoke_dist.store.logs.replicated import ReplicatedLog
from evoke_dist.telemetry import journal
from tests import tiny
from tests.remains import KINDS, kinds_in, secret, traces
from tests.rig import until

NAME = "patients/harriet-voss.txt"
OPTIONS = {"it fits": {"budget": 2000}, "it is recalled": {"budget": 256}}


def stored_keys(rig):
    rig.engine.store.flush()
    return set(rig.store.tiers.saved_keys())


def names(rig):
    return survey.session_names(rig.pool.members, "default")


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("how", ["delete", "remove", "replace"])
def test_erased_text_is_prefilled_again_at_once_and_is_in_no_file_after_a_stop(rig, tmp_path, how, options):
    other, session = rig.session("other", **options), rig.session(**options)
    other.add(tiny.text(400), "kept")
    first = session.add(secret(1), NAME)
    session.add(tiny.text(400), "kept")
    session.ask("Why?", remember=False)
    sought = traces(rig.pool, "s", lambda message: message.name == NAME)
    stored_keys(rig)
    assert kinds_in(tmp_path, sought) == KINDS | {"name"}
    if how == "delete":
        session.call(calls.Delete)
    elif how == "remove":
        session.remove(NAME)
    else:
        session.add("Nothing.", NAME)
        del sought["name"]
    assert not any(each in rig.store.tiers.warm.arena[: 8 << 20].tobytes() for each in sought["KV"])
    again = rig.session("again", **options)
    assert again.add(secret(1), NAME).prefilled_tokens >= first.tokens - 32  # the others have the same framing
    again.call(calls.Delete)
    other.release()
    assert other.ask("Why?").stats.recomputed_tokens == 0
    rig.close()
    assert kinds_in(tmp_path, sought) == set()


def test_without_a_stop_the_files_lose_it_by_themselves(start, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "WIPE_SECONDS", 0.1)
    rig = start()
    session = rig.session(budget=256)
    session.add(secret(1), NAME)
    sought = traces(rig.pool, "s")
    session.remove(NAME)
    until(lambda: kinds_in(tmp_path, sought) == {"name", "text", "token ids", "embeddings"}, 20)
    assert not rig.engine.settle_logs()
    rig.engine.settle_logs(0)[0].result()
    until(lambda: not kinds_in(tmp_path, sought), 20)
    assert not rig.store.logs.unerased_headers()


def test_blocks_stay_until_the_last_session_that_uses_them_goes(start):
    rig = start()
    for name in "ab":
        rig.session(name, budget=256).add(secret(1), NAME)
    rig = start()
    rig.session("a").call(calls.Delete)
    assert rig.session("c", budget=256).add(secret(1), NAME).prefilled_tokens == 0
    rig.session("b").remove(NAME)
    assert rig.session("c").ask(secret(1)[:40]).stats.recomputed_tokens == 0
    for name in "bc":
        rig.session(name).call(calls.Delete)
    assert not stored_keys(rig)


@pytest.mark.parametrize("policy", ["evoke", "h2o"])
def test_blocks_that_no_message_kept_go_with_the_session_even_after_a_restart(start, policy):
    session = start().session(budget=448, policy=policy)
    for number in range(3):
        session.add(secret(number))
    if policy == "evoke":
        session.ask(f"{secret(3)} Why?", remember=False)

    def cancel_midway(progress):
        if progress.done:
            handle.cancel()

    handle = session.submit(calls.Add, Addition(secret(4, 1000)), emit=cancel_midway)
    assert isinstance(handle.future.exception(), CancelledError)
    rig = start()
    before = stored_keys(rig)
    assert rig.session().call(internal.Erase) == before and not stored_keys(rig)


def test_a_token_policys_caches_go_with_a_source_that_they_hold(rig):
    session = rig.session(budget=448, policy="h2o")
    session.add(secret(1, 300), NAME)
    caches = set(session.inner.transcript.folded.keys)
    assert caches <= stored_keys(rig)
    session.remove(NAME)
    assert not caches & (stored_keys(rig) | session.inner.account.blocks.keys())


def test_a_temporary_sessions_kv_stays_a_cache_and_its_text_does_not(rig, tmp_path):
    session = rig.session(budget=256)
    session.add(secret(1), NAME)
    sought = traces(rig.pool, "s")
    rig.engine.submit(calls.Delete(session.options, keeps_kv=True)).result()
    (unrelated := rig.session("unrelated", budget=256)).add(secret(2))
    unrelated.call(calls.Delete)
    again = rig.session("again", budget=256)
    assert again.add(secret(1), NAME).prefilled_tokens < 64
    rig.engine.submit(calls.Delete(again.options, keeps_kv=True)).result()
    rig.close()
    assert kinds_in(tmp_path, sought) == {"KV", "embeddings"}


def test_removing_drops_prefetched_blocks_and_an_unremembered_reply(rig):
    session = rig.session(budget=256)
    session.add(secret(1), NAME)
    session.ask("Why?", remember=False)
    session.call(calls.Prefetch, NAME)
    assert rig.engine.store.prefetcher.wait_until_idle(20) and rig.engine.store.prefetcher.used_bytes
    session.remove(NAME)
    assert not rig.engine.store.prefetcher.used_bytes
    assert EngineInspector(rig.engine).snapshots([("default", "s")])["default", "s"].trace is None


def test_a_failed_compaction_stays_on_record_until_another_succeeds(rig, tmp_path, monkeypatch):
    def fail(*_):
        raise UnavailableError("the store is away")

    session = rig.session(budget=256)
    session.add(secret(1), NAME)
    sought = traces(rig.pool, "s")
    session.remove(NAME)
    with monkeypatch.context() as patch:
        patch.setattr(ReplicatedLog, "replace", fail)
        session.release()
    assert [header.log.name for header in rig.store.logs.unerased_headers()] == ["s"]
    session.call(internal.Settle)
    assert not rig.store.logs.unerased_headers()
    rig.close()
    assert kinds_in(tmp_path, sought) == set()


def test_reading_a_deleted_session_does_not_bring_it_back(rig):
    session = rig.session()
    session.add("Text.", "notes")
    session.call(calls.Delete)
    for call, *arguments in [
        (calls.Describe,),
        (calls.ListFiles,),
        (calls.Ask, Question("Why?", 1, remember=False)),
        (calls.Remove, "notes"),
        (calls.Recall, "notes"),
        (calls.Prefetch, "notes"),
        (internal.Pin, "notes", True),
        (internal.Evict, None),
        (internal.ReadAttachment, "key"),
    ]:
        with pytest.raises(NotFoundError, match="there is no session 's'"):
            session.call(call, *arguments)
    session.release()
    session.call(internal.Settle)
    assert names(rig) == []
    session.add("It begins again.")
    assert names(rig) == ["s"]


def test_a_refused_request_leaves_no_session_and_harms_none_that_was_there(rig):
    def refuse(name, request_id):
        call = calls.Add(SessionOptions(name, 256), Addition(secret(1), pinned=True))
        with pytest.raises(EvokeError, match="budget"):
            rig.engine.submit(call, request=RequestInfo(request_id)).result()

    rig.session("there", budget=256)
    for name in ("there", "new"):
        refuse(name, name)
    assert names(rig) == ["there"]


def test_no_event_has_a_sources_name_or_a_requests_text(rig, monkeypatch, capsys):
    package = journal.logging.getLogger("evoke_dist")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(package, name, getattr(package, name))
    events, session = journal.Journal(), rig.session(budget=256)
    session.add("Text.", NAME)
    session.remove(NAME)
    with pytest.raises(NotFoundError, match=NAME):
        session.remove(NAME)
    monkeypatch.setattr(session.inner.prefetcher, "hint", lambda text: {}[text])
    with pytest.raises(EvokeError, match=NAME):
        session.call(calls.Prefetch, NAME)
    entries = events.take()
    assert [entry.kind for entry in entries] == ["added", "refused", "error"] and "KeyError" in entries[-1].message
    assert NAME not in repr(entries) + capsys.readouterr().err
