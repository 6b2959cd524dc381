"""What operators see of HTTP requests."""

import contextlib
import urllib.error
import urllib.request
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from evoke_dist.cli.remote import reports
from evoke_dist.serving.inspection.catalog import Catalog
from tests.serving.test_openai import said


def test_a_conversation_is_listed_with_its_first_words_user_last_use_and_parent(serve):
    served, opening = serve(), "Plan a  trip\nto Lisbon, with three stops on the way there"
    stored = served.client.responses.create(model="any", input=opening, max_output_tokens=2, user="ada\x1b[2J")
    for question in ("By train?", "By car?"):
        body = {"input": question, "previous_response_id": stored.id, "max_output_tokens": 2, "user": {"not": "text"}}
        served.http.post("/v1/responses", json=body)
    pool = serve().rig.pool  # after a restart
    cluster = SimpleNamespace(
        require_recovered=lambda _: None, pool=lambda: pool, snapshots=lambda _: {}, engine_of=lambda _: None
    )
    first, fork = listed = sorted(Catalog(cluster).sessions(bool, 0, "").sessions, key=lambda each: each.last_use)
    assert first.first_words == fork.first_words == "Plan a trip to Lisbon, with three stops \u2026"
    assert (first.user, first.parent, fork.user, fork.parent) == ("ada\x1b[2J", "", "", first.name)
    assert 0 < first.last_use < fork.last_use
    _, first_row, fork_row = reports.sessions(listed).split("\n")
    assert r"ada\x1b[2J" in first_row and first.name[-16:] in fork_row and "Plan a trip" in fork_row


def test_requests_are_counted_by_route_and_status_and_never_by_path(serve):
    served = serve()
    served.chat(said("Hello"))
    for path, body in [("/v1/chat/completions", b"{"), ("/generate", b"\0"), ("/secret-1", None), ("/secret-2", None)]:
        with contextlib.suppress(urllib.error.HTTPError):
            urllib.request.urlopen(served.url + path, body)
    with urllib.request.urlopen(f"{served.url}/metrics") as reply:
        samples = [each for family in text_string_to_metric_families(reply.read().decode()) for each in family.samples]
    assert {(*s.labels.values(), s.value) for s in samples if s.name == "evoke_http_requests_total" and s.value} == {
        ("/v1/chat/completions", "200", 1),
        ("/v1/chat/completions", "400", 1),
        ("/generate", "422", 1),
        ("other", "404", 2),
    }
