"""Writes a session's present state as a few log entries, which replace its whole log. Removed text is not in them."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from evoke_dist.blocks.summary import Usage
from evoke_dist.context.messages import Message
from evoke_dist.engine.session.change import Carried, Change
from evoke_dist.engine.session.traces import MENTIONS, Trace
from evoke_dist.engine.session.transcript import Transcript

_SPANS_PER_ENTRY = 1024
_TRACES_PER_ENTRY = 256
_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(Usage)))


def snapshot(transcript: Transcript, outcomes: Mapping[str, dict[str, Any]]) -> Iterator[Change]:
    """Replaying these changes gives the same state as replaying the log."""
    messages, spans = list[Message](), 0
    yield Change(transcript.setup)
    for message in transcript.messages.values():
        messages.append(message)
        if (spans := spans + len(message.spans)) >= _SPANS_PER_ENTRY:
            yield Change(messages=messages)
            messages, spans = [], 0
    traces = transcript.traces.repacked(transcript.spans)
    while batch := dict(itertools.islice(traces, _TRACES_PER_ENTRY)):
        yield Change(traces=batch)
    carried = Carried(
        turns=transcript.turns,
        next_id=transcript.next_id,
        traced_reply=transcript.traced_reply,
        pinned=[message.id for message in transcript.pinned],
        usage={id: _fields(span.usage) for id, span in transcript.spans.items()},
        outcomes={id: kept for id, each in outcomes.items() if (kept := _outcome(each, transcript)) is not None},
    )
    yield Change(
        messages=messages,
        focus=transcript.focus.id if transcript.focus else None,
        files=transcript.files,
        folded=transcript.folded,
        trace=last_trace(transcript),
        labels=transcript.labels,
        attachments=dict(transcript.attachments),
        carried=carried,
    )


def last_trace(transcript: Transcript) -> Trace | None:
    """If its turn has been removed, only its figures are left. Its matches had the question's words."""
    if not transcript.trace:
        return None
    if transcript.traced_reply in transcript.messages:
        return transcript.traces.scrubbed(transcript.trace, transcript.spans)
    return transcript.trace | {"question": "", "answer": ""} | {name: [] for name in (*MENTIONS, "prompt")}


def _outcome(outcome: dict[str, Any], transcript: Transcript) -> dict[str, Any] | None:
    """A removed reply's outcome goes with it."""
    return outcome if "recalled" not in outcome or outcome["reply"] in transcript.messages else None
