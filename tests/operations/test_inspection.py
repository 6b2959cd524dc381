"""`evoke inspect`, `evoke admin` and the metrics, on three nodes. Each test leaves them whole."""

import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import pytest

from evoke_dist.store.disk.database import WIPE_SECONDS
from evoke_dist.transport import inspection_pb2 as pb
from tests import tiny
from tests.command import EVOKE, evoke
from tests.multinode import wait_until_whole
from tests.operations.site import (
    BUDGET,
    FACT,
    KEYS,
    QUESTION,
    SHORT,
    TOKEN_BYTES,
    fetch,
    printed,
    remote,
    samples,
    tool,
    total,
)
from tests.remains import kinds_in, secret
from tests.rig import damage_free_pages, until

ROOT = Path(__file__).parents[2]


def reading(site, name, start, **options):
    session = site.client.session(name, BUDGET, **options)
    session.add(tiny.with_fact(2000, FACT, start), "notes")
    return session


def tiers(name):
    return printed("inspect", "session", name)["tier_tokens"]


def on_disk(site, table, read):
    """What `read` makes of each store's own file, with no store's word for it."""
    found = []
    for path in sorted(site.data.glob(f"store-*/{'blocks' if table == 'blocks' else 'logs'}")):
        with lmdb.open(str(path), readonly=True, max_dbs=2, lib_version=0) as environment:
            opened = environment.open_db(table.encode(), create=False)
            with environment.begin(opened) as transaction:
                found += [read(key, value) for key, value in transaction.cursor()]
    return found


def stored_keys(site):
    printed("inspect", "cluster")  # which has the warm blocks written out
    return set(on_disk(site, "blocks", lambda key, _: key.hex()))


def test_after_a_known_workload_the_counters_are_exact_and_the_tiers_add_up(site):
    session = reading(site, "counted", 0, policy="tests.policies.custom:BestFew(count=3)")
    blocks = printed("inspect", "blocks", "--session", "counted")
    evoke("admin", "evict", "counted", "--to-cold", status=0)
    before, replies = samples(site), []
    for step in ("cold", "hot", "warm", "staged"):
        if step in ("warm", "staged"):
            until(
                lambda: (
                    {b["tier"] for b in printed("inspect", "blocks", "--session", "counted") if "4711" in b["text"]}
                    == {"hot"}
                )
            )
            assert printed("admin", "evict", "counted") == {"blocks": 3}
        if step == "staged":
            staged = total(samples(site), "prefetched_blocks_total") + len(blocks) + 3  # and its name and two framings
            evoke("admin", "prefetch", "counted", "notes", status=0)
            until(lambda staged=staged: total(samples(site), "prefetched_blocks_total") == staged)
        replies.append(session.ask(QUESTION, remember=False, **SHORT))
    after = samples(site)

    def grew(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert [grew("needed_blocks_total", tier=tier) for tier in ("hot", "warm", "cold", "recomputed")] == [3, 6, 3, 0]
    assert [grew("evictions_total", reason=reason) for reason in ("asked", "budget", "pool")] == [6, 0, 0]
    assert grew("prefetch_hits_total") == 3 + 1  # and the source's name
    assert (grew("recomputed_blocks_total"), grew("generated_tokens_total")) == (0, 32)
    assert (grew("first_token_seconds_count"), grew("restore_seconds_count"), total(after, "queue_depth")) == (4, 3, 0)
    assert grew("requests_total", outcome="done") == 4 + 2 + 1
    for name in ("restored_tokens", "prefilled_tokens"):
        assert grew(f"{name}_total") == sum(getattr(reply.stats, name) for reply in replies)
    assert grew("restore_seconds_sum") == pytest.approx(sum(reply.stats.restore_seconds for reply in replies), abs=0.01)
    assert grew("transport_bytes_total") >= grew("restored_tokens_total") * TOKEN_BYTES

    evoke("admin", "prefetch", "counted", status=0)
    cluster, found, sizes = (
        printed("inspect", "cluster"),
        samples(site),
        on_disk(site, "blocks", lambda _, value: len(value)),
    )
    used = {tier["name"]: tier["used_bytes"] for tier in cluster["tiers"]}
    assert used == {name: total(found, "tier_bytes", tier=name) for name in used}
    assert (used["warm"], used["cold"]) == (sum(sizes), sum((size // 4096 + 1) * 4096 for size in sizes))
    assert used["hot"] == session.info().hot_tokens * TOKEN_BYTES
    assert (cluster["missing_block_replicas"], cluster["missing_log_replicas"], cluster["replicas"]) == (0, 0, 2)
    assert [node["state"] for node in cluster["nodes"]] == ["up"] * 3
    assert re.search("native.*shared memory", evoke("inspect", "cluster").stdout)


def test_a_session_its_blocks_and_its_last_turn_are_shown(site):
    session = reading(site, "shown", 1, codec="int8")
    reply = session.ask(QUESTION, **SHORT)
    (listed,) = [each for each in printed("inspect", "sessions") if each["name"] == "shown"]
    assert [listed[name] for name in ("context_tokens", "hot_tokens", "turns", "budget")] == [
        reply.stats.context_tokens,
        session.info().hot_tokens,
        1,
        BUDGET,
    ]
    blocks = printed("inspect", "blocks", "--session", "shown")
    assert "".join(block["text"] for block in blocks if block["source"]) == tiny.with_fact(2000, FACT, 1)
    assert tiers("shown") == {tier: sum(b["tokens"] for b in blocks if b["tier"] == tier) for tier in ("hot", "warm")}
    assert re.search(r"notes +[\d,]+ +[\u2588\u2592]{40,}", evoke("inspect", "session", "shown").stdout)
    paged = remote(site).pages("ListBlocks", pb.BlocksRequest(session=pb.SessionName(name="shown"), page_size=7))
    assert [block.key for page in paged for block in page.blocks] == [block["key"] for block in blocks]
    paged = remote(site).pages("ListSessions", pb.SessionsRequest(page_size=1))
    assert [each.name for page in paged for each in page.sessions] == site.client.sessions()

    key = next(line for line in evoke("inspect", "blocks", "--session", "shown").stdout.splitlines() if "notes" in line)
    assert blocks[0]["key"] in evoke("inspect", "block", key.split()[0], status=0).stdout
    block = printed("inspect", "block", next(block["key"] for block in blocks if "4711" in block["text"]))
    assert (block["tier"], block["codec"], len(block["replicas"]), block["uses"]) == ("hot", "int8", 2, 1)
    assert set(block["score_parts"]) == {"attention", "recency", "frequency", "links", "expectation"}

    session.release()  # the explanation is in the log
    explained = printed("inspect", "explain", "shown")
    assert [(each["tier"], each["text"][:50]) for each in explained["recalled"]] == [
        (b.tier, b.text[:50]) for b in reply.recalled
    ]
    best = next(each for each in explained["recalled"] if each["key"] == block["key"])
    assert best["score"] == pytest.approx(best["meaning"] + best["words"], abs=1e-3)
    assert explained["passed_over"] and explained["evicted"] and explained["seconds"]["prefill"] > 0
    assert FACT in explained["prompt"]
    session.ask("And later?", **SHORT)
    for turn in (explained["turn"], explained["request_id"]):
        assert printed("inspect", "explain", "shown", turn) == explained
    assert "has no record of a turn 99" in evoke("inspect", "explain", "shown", 99, status=2).stderr
    session.ask("Anything else?", remember=False, **SHORT)
    assert re.search("not remembered\nquestion +Anything else", evoke("inspect", "explain", "shown").stdout)
    assert "there is no session 'nobody'" in evoke("inspect", "explain", "nobody", status=2).stderr


def test_control_characters_and_markup_are_printed_as_plain_text(site):
    nasty = "[bold red]x[/] :smile: \x1b[2J\x1b]0;t\x07\x9b\r\u202e"
    session = site.client.session(nasty, BUDGET)
    session.add(f"{nasty} {tiny.text(600)}", nasty)
    session.ask(f"{nasty}?", **SHORT)
    key = printed("inspect", "blocks", "--session", nasty)[0]["key"]
    for arguments in (
        ["sessions"],
        ["session", nasty],
        ["blocks", "--session", nasty],
        ["block", key],
        ["explain", nasty],
        ["events"],
        ["top", "--count", 1],
    ):
        until(lambda: any(event["session"] == nasty for event in printed("inspect", "events")))
        text = evoke("inspect", *arguments, status=0).stdout
        assert "[bold red]x[/] :smile: \\x1b[2J" in text
        assert text.replace("\n", "").isprintable()


def test_events_are_followed_and_logged_with_their_requests_id(site):
    command = [*EVOKE, "inspect", "events", "--follow", "--json", "--session", "followed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as following:
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        headers = fetch(f"{site.url}/v1/chat/completions", KEYS["admin"], body, X_Evoke_Session="followed")[2]
        event = json.loads(following.stdout.readline())
        following.terminate()
    assert (event["kind"], event["request_id"]) == ("turn", headers["X-Request-Id"])
    until(lambda: event in map(json.loads, (site.data / "events.jsonl").read_text().splitlines()))
    frames = evoke("inspect", "top", "--count", 2, "--interval", 0.1).stdout
    assert frames.count("tokens a second") == 2 and event["request_id"] in frames


def test_a_source_is_pinned_unpinned_evicted_and_prefetched(site):
    session = reading(site, "steered", 2)
    session.add("The lighthouse keeper is away until Monday.", "rota")
    evoke("admin", "pin", "steered", "rota", status=0)
    assert "too small" in evoke("admin", "pin", "steered", "notes", status=2).stderr
    evoke("admin", "evict", "steered", "--to-cold", status=0)
    parts = printed("inspect", "session", "steered")["parts"]
    assert [(p["source"], p["pinned"], [run["tier"] for run in p["runs"]]) for p in parts] == [
        ("notes", False, ["cold"]),
        ("rota", True, ["hot"]),
    ]
    assert printed("admin", "prefetch", "steered", "notes") == {"blocks": parts[0]["runs"][0]["blocks"]}
    assert set(tiers("steered")) == {"hot", "warm"}
    session.release()
    assert "rota" not in [
        block.name for block in session.ask("Is the lighthouse keeper away?", remember=False, **SHORT).recalled
    ]
    evoke("admin", "unpin", "steered", "rota", status=0)
    assert "rota" in [block.name for block in session.ask("Is the lighthouse keeper away?", **SHORT).recalled]


def test_an_exported_session_is_imported_whole_and_a_damaged_file_is_refused(site, tmp_path):
    session, file = reading(site, "original", 3), tmp_path / "session.evoke"
    session.ask("Well?", **SHORT)
    evoke("admin", "export", "original", file, status=0)
    assert "already" in evoke("admin", "import", file, status=2).stderr
    evoke("admin", "import", file, "--session", "copy", status=0)
    replies = [each.ask(QUESTION, **SHORT) for each in (session, site.client.session("copy"))]
    assert len({(reply.text, reply.stats.context_tokens, reply.stats.recomputed_tokens) for reply in replies}) == 1
    whole = file.read_bytes()
    evoke("admin", "export", "nobody", file, status=2)
    assert file.read_bytes() == whole
    file.write_bytes(whole[:-100])
    assert "truncated" in evoke("admin", "import", file, "--session", "half", status=2).stderr
    assert "half" not in site.client.sessions()


def test_after_a_delete_no_store_holds_anything_that_only_that_session_used(site):
    kept = reading(site, "kept", 4)
    before, doomed = stored_keys(site), reading(site, "the doomed one", 4)
    doomed.add(tiny.text(1500, 5), "secret")
    doomed.add(tiny.text(1500, 6), "secret")  # the first is erased now
    doomed.ask(f"{tiny.text(1500, 7)} Why?", remember=False, **SHORT)  # never logged
    doomed.ask(QUESTION, **SHORT)
    own = stored_keys(site) - before
    assert printed("admin", "delete", "the doomed one") == {"blocks": len(own)} and len(own) > 80
    assert stored_keys(site) == before
    assert not any(on_disk(site, "headers", lambda _, value: b"doomed" in value))
    assert not any(on_disk(site, "entries", lambda _, value: b"secret" in value))
    kept.release()
    assert kept.ask(QUESTION, **SHORT).stats.recomputed_tokens == 0


def test_an_export_just_after_a_removal_lacks_the_source(site, tmp_path):
    session = reading(site, "exported", 2)
    session.add(secret(1), "harriet-voss.txt")
    session.remove("harriet-voss.txt")
    evoke("admin", "export", "exported", tmp_path / "session.evoke", status=0)
    sought = {"text": [secret(1)[:15].encode()], "name": [b"harriet-voss"]}
    assert not kinds_in(tmp_path, sought) and "harriet-voss" not in evoke("inspect", "events", status=0).stdout
    until(lambda: not kinds_in(site.data, sought), 30)


def test_verify_finds_damaged_blocks_and_logs_and_repair_mends_them(site):
    session = site.client.session("damaged", BUDGET)
    session.add(f"A telltale sentence. {tiny.text(1000, 8)}")
    assert not printed("inspect", "verify")["damage"]
    key = printed("inspect", "blocks", "--session", "damaged")[3]["key"]
    for kind, mark in (("blocks", bytes.fromhex(key)), ("logs", b"A telltale sentence")):
        path = next(path for path in site.data.glob(f"store-*/{kind}/data.mdb") if mark in path.read_bytes())
        with path.open("r+b") as file:
            for found in re.finditer(b"EVKB.{12}" * (kind == "blocks") + re.escape(mark), path.read_bytes(), re.DOTALL):
                file.seek(found.end() + 3)
                file.write(b"\xff\x00\xff")
    for _ in range(2):  # looking mends nothing
        assert {each["what"] for each in printed("inspect", "verify", status=1)["damage"]} == {key, "default/damaged"}
    assert printed("admin", "repair")["repaired"] == 2
    until(lambda: len(printed("inspect", "block", key)["replicas"]) == 2)
    assert "none damaged" in evoke("inspect", "verify", status=0).stdout
    until(lambda: printed("inspect", "cluster")["missing_block_replicas"] == 0)


def test_repair_has_a_log_file_rebuilt_whose_damage_only_a_write_would_meet(site):
    reading(site, "outlasts its file", 0)
    wait_until_whole(site.client, 3)
    time.sleep(1.5 * WIPE_SECONDS)  # or the wipe that follows the last write would meet the damage first
    folders = sorted(site.data.glob("store-*"))
    ids = [(folder / "store.json").read_text() for folder in folders]
    for folder in folders[:2]:  # as many as a log has copies
        damage_free_pages(folder / "logs/data.mdb")
    assert printed("admin", "repair")["repaired"] == 2
    assert [(folder / "store.json").read_text() for folder in folders] == ids
    assert site.client.session("outlasts its file").ask(QUESTION, **SHORT).stats.recomputed_tokens == 0
    wait_until_whole(site.client, 3)


@pytest.mark.parametrize("kind", ["StoreActor", "EngineActor"])
def test_a_node_that_does_not_answer_is_shown_as_such(site, kind):
    reading(site, "still listed", 0)
    (frozen := site.nodes.actors(kind)[0]).suspend()
    try:
        assert sorted(node["state"] for node in printed("inspect", "cluster")["nodes"]) == ["not answering", "up", "up"]
        assert "still listed" in evoke("inspect", "sessions", status=0).stdout
        assert total(samples(site), "node_up") == 2
        evoke("inspect", "verify", status=int(kind == "StoreActor"))
    finally:
        frozen.resume()
    wait_until_whole(site.client, 3)


def test_grpcurl_lists_and_calls_the_service(site):
    def grpcurl(*words, data=()):
        command = [
            tool("grpcurl"),
            "-plaintext",
            "-H",
            f"authorization: Bearer {KEYS['admin']}",
            *data,
            site.address,
            *words,
        ]
        return subprocess.check_output(command, text=True)

    reading(site, "curled", 0)
    assert {"evoke.inspection.v1.Inspection", "evoke.inspection.v1.Admin"} < set(grpcurl("list").split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    session = grpcurl("evoke.inspection.v1.Inspection/GetSession", data=["-d", '{"name": "curled"}'])
    assert json.loads(session)["parts"][0]["source"] == "notes"


def test_promtool_accepts_the_metrics_and_the_dashboards_queries(site, tmp_path):
    subprocess.run(
        [tool("promtool"), "check", "metrics"],
        input=fetch(f"{site.url}/metrics", KEYS["admin"])[1],
        text=True,
        check=True,
    )
    rules = [
        {"record": f"query:{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(queries())
    ]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.json"], check=True)


def queries():
    panels = json.loads((ROOT / "cluster/grafana.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def test_the_dashboard_and_the_docs_name_the_metrics_that_exist(site):
    names = {sample.name for sample in samples(site)}
    assert all(set() < set(re.findall(r"evoke_\w+", query)) <= names for query in queries())
    documented = set(re.findall(r"`(evoke_\w+)`", (ROOT / "docs/operations.md").read_text()))
    documented = {name for name in documented if "object_store" not in name}  # this service has none
    assert documented == {re.sub("_(bucket|count|sum)$", "", name) for name in names}


def test_inspect_imports_neither_torch_nor_ray(site):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *EVOKE[1:], "inspect", "sessions"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert not {"torch", "ray", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_draining_a_node_under_load_loses_no_block_and_fails_no_request(site):
    sessions, stopping = [reading(site, f"busy {number}", 9 + number) for number in range(4)], threading.Event()

    def talk(session):
        replies = []
        while not stopping.wait(0.05):
            session.add(tiny.TEXT[len(replies) * 500 :][:500])
            replies.append(session.ask(QUESTION, **SHORT))
            if len(replies) % 3 == 0:
                session.release()
        return replies

    before, engine = stored_keys(site), sessions[0].info().engine
    node = next(node for node in printed("inspect", "cluster")["nodes"] if node["engines"][0]["name"] == engine)
    assert "matches 3 nodes" in evoke("admin", "drain", node["host"], status=2).stderr
    with ThreadPoolExecutor(4) as threads:
        talks = [threads.submit(talk, session) for session in sessions]
        try:
            evoke("admin", "drain", node["store"]["id"][:8], status=0)
            cluster = printed("inspect", "cluster")
        finally:
            stopping.set()
    (drained,) = [each for each in cluster["nodes"] if each["id"] == node["id"]]
    assert (drained["state"], [tier["used_bytes"] for tier in drained["store"]["tiers"]]) == ("drained", [0, 0, 0])
    for session, replies in zip(sessions, (each.result() for each in talks), strict=True):
        assert session.info().turns == len(replies) > 2 and session.info().engine != engine
        assert not any(reply.stats.recomputed_tokens for reply in replies)
    assert before <= stored_keys(site)
    until(lambda: printed("inspect", "cluster")["missing_block_replicas"] == 0, 10)  # the last may be on their way
    evoke("admin", "drain", node["id"], "--undo", status=0)
    assert all(store.cold.blocks for store in wait_until_whole(site.client, 3).stores)


def test_a_lost_node_is_listed_with_the_replicas_that_are_missing(site):
    def noticed():  # a node's actors outlive it for a moment
        cluster = printed("inspect", "cluster")
        return any(not node["store"]["answers"] for node in cluster["nodes"]) and cluster

    site.nodes.tell("kill")
    cluster = until(noticed, 30)
    assert sorted(node["state"] for node in cluster["nodes"])[1:] == ["up", "up"]
    assert sum(node["state"] in ("lost", "not answering") for node in cluster["nodes"]) == 1
    assert cluster["missing_block_replicas"] > 0 < cluster["missing_log_replicas"]
    wait_until_whole(site.client, 2)
    assert printed("inspect", "cluster")["missing_block_replicas"] == 0
