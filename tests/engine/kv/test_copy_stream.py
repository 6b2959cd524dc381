"""The GPU's way of copying, on a CPU: restores are queued, and land as late as the order of the streams allows."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

from tests import tiny


class LateStream:
    def __init__(self, pages, monkeypatch):
        self.queued, self.landed, self._lock, kernels = [], 0, threading.Lock(), pages._kernels

        def pack(*arguments):  # its download waits for all that is before it in the stream
            self.run()
            return kernels.pack(*arguments)

        def unpack(*arguments):
            self.queued.append(lambda: kernels.unpack(*arguments))

        pages._copies, pages._kernels = self, SimpleNamespace(pack=pack, unpack=unpack)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(wait_stream=LateStream.run))

    def run(self):
        with self._lock:
            while self.queued:
                self.queued.pop(0)()
                self.landed += 1


@pytest.mark.parametrize("codec", ["raw", "int8"])
@pytest.mark.parametrize("waits", [True, False])
def test_a_step_sees_late_restores_only_because_it_waits_for_them(start, sampled, monkeypatch, codec, waits):
    def logits(session):
        session.release()
        assert session.ask(tiny.text(20), 1, remember=False).stats.restored_tokens > 0
        return sampled[-1]

    session = (rig := start()).session(budget=256, codec=codec)
    session.add(tiny.text(1000))
    expected, stream = logits(session), LateStream(rig.engine.pages, monkeypatch)
    rig.engine.store.flush()
    rig.engine.pages.tensor.zero_()
    if not waits:
        monkeypatch.setattr(rig.engine.pages, "wait_for_copies", lambda: None)
    assert torch.equal(logits(session), expected) == waits
    assert bool(stream.landed) == waits


def test_blocks_saved_through_the_stream_are_the_same(start, monkeypatch):
    (pages := start().engine.pages).tensor.normal_()
    table = pages.of(torch.arange(7, 40, dtype=torch.int32).numpy())
    direct = [bytes(pages.to_block(bytes(32), table, bits)) for bits in (0, 8, 4)]
    LateStream(pages, monkeypatch)
    assert [bytes(pages.to_block(bytes(32), table, bits)) for bits in (0, 8, 4)] == direct
