"""The file of events."""

import json
import resource

from evoke_dist.journal import Entry
from evoke_dist.serving.inspection.events import Events


def test_a_full_disk_leaves_no_half_line(tmp_path):
    def add(message):
        events.add([Entry(0.0, "info", "store", message, "router", "", "", "")])

    events, limits = Events(), resource.getrlimit(resource.RLIMIT_FSIZE)
    events.path = tmp_path / "events.jsonl"
    add("before")
    resource.setrlimit(resource.RLIMIT_FSIZE, (events.path.stat().st_size + 20, limits[1]))
    try:
        add("while it is full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    add("after")
    assert [json.loads(line)["message"] for line in events.path.read_text().splitlines()] == ["before", "after"]
