import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoke_dist.errors import ModelError
from evoke_dist.model.sampling import Sampler, TextStream

LOGITS = np.log(np.array([0.15, 0.5, 0.05, 0.3], np.float32))


def shares(temperature, top_p):
    sample = Sampler(temperature, top_p, seed=0)
    return np.bincount([sample(LOGITS) for _ in range(4000)], minlength=4) / 4000


def test_temperature_and_top_p_shape_the_distribution():
    assert shares(0, 1).tolist() == [0, 1, 0, 0]
    assert shares(1, 1) == pytest.approx([0.15, 0.5, 0.05, 0.3], abs=0.03)
    assert shares(0.5, 1) == pytest.approx([0.062, 0.685, 0.007, 0.247], abs=0.03)
    assert shares(1, 0.7) == pytest.approx([0, 0.625, 0, 0.375], abs=0.03)


def test_nans_in_the_cache_fail_the_request(rig):
    session = rig.session()
    session.add("The harbour board signed the lease.")
    rig.engine.runtime.runner.pages.tensor.fill_(np.nan)
    with pytest.raises(ModelError, match="not finite"):
        session.ask("Who signed it?")


def test_a_seed_repeats_a_reply(rig):
    session = rig.session()
    first, again, other = (session.ask("Hi", 20, temperature=1, seed=seed, remember=False).text for seed in (1, 1, 2))
    assert first == again != other


@given(st.text("ab é🙂", max_size=20), st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=2))
def test_pieces_add_up_to_the_text_before_the_first_stop_string(text, stops):
    stream, pieces = TextStream(lambda tokens: bytes(tokens).decode(errors="replace"), tuple(stops)), []
    for token in text.encode():
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    seen = next((text[:end] for end in range(len(text)) if any(stop in text[:end] for stop in stops)), text)
    assert "".join(pieces) + stream.finish() == text[: min((seen.find(s) for s in stops if s in seen), default=None)]


def test_a_stop_string_ends_a_reply(rig):
    session = rig.session()
    whole = session.ask("Hi", 30, remember=False).text
    stop = next(whole[at : at + 3] for at in range(10, len(whole)) if whole[at : at + 3].isascii())
    reply = session.ask("Hi", 30, stop=(stop,))
    assert (reply.text, reply.finish_reason) == (whole[: whole.index(stop)], "stop")
