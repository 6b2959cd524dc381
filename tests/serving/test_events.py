"""The file of events."""

import json

from evoke_dist.serving.inspection.events import Events
from evoke_dist.telemetry.journal import Entry
from tests.rig import files_limited_to


def test_a_full_disk_leaves_no_half_line(tmp_path):
    def add(message):
        events.add([Entry(0.0, "info", "store", message, "router", "", "", "")])

    events = Events()
    events.path = tmp_path / "events.jsonl"
    add("before")
    with files_limited_to(events.path.stat().st_size + 20):
        add("while it is full")
    add("after")
    assert [json.loads(line)["message"] for line in events.path.read_text().splitlines()] == ["before", "after"]
