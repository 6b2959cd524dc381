import numpy as np
import pytest
import torch
import transformers

from evoke_client.errors import ModelError
from evoke_dist.engine.executor.sampler import sample
from evoke_dist.engine.scheduler.needs import SamplingParams

LOGITS = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()


def shares(temperature, top_p):
    params = [SamplingParams(temperature, top_p, draw) for draw in np.random.default_rng(0).random(4000)]
    return np.bincount([token for token, _ in sample(LOGITS.repeat(4000, 1), params)], minlength=4) / 4000


def test_each_row_of_a_batch_gets_what_it_would_get_alone_and_a_nan_fails_only_its_row():
    logits, draws = torch.randn(12, 500, generator=torch.manual_seed(0)), np.random.default_rng(0).random(12)
    logits[[3, 4, 5], 7] = torch.nan
    params = [SamplingParams(row % 3 / 2, (1, 0.8)[row % 2], draws[row], row > 8) for row in range(12)]
    together = sample(logits, params)
    assert together == [sample(logits[row : row + 1], [params[row]])[0] for row in range(12)]
    assert [row for row, (token, _) in enumerate(together) if token is None] == [3, 4, 5]
    token, logprob = together[11]
    assert logprob == pytest.approx(logits[11].log_softmax(0)[token].item())


def test_temperature_and_top_p_shape_the_distribution():
    assert shares(0, 1).tolist() == [0, 1, 0, 0]
    assert shares(1, 1) == pytest.approx([0.15, 0.5, 0.05, 0.3], abs=0.03)
    assert shares(0.5, 1) == pytest.approx([0.062, 0.685, 0.007, 0.247], abs=0.03)
    assert shares(1, 0.7) == pytest.approx([0, 0.625, 0, 0.375], abs=0.03)


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        ({"typical_p": 0.4}, [transformers.TypicalLogitsWarper(0.4)]),
        ({"top_k": 9, "top_p": 0.6}, [transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.6)]),
        ({"top_p": 0.0}, [transformers.TopKLogitsWarper(1)]),
    ],
)
def test_a_cut_distribution_is_that_of_transformers(settings, warpers):
    logits = 1.5 * torch.randn(1, 64, generator=torch.manual_seed(1))
    expected = transformers.LogitsProcessorList(warpers)(None, logits / 0.8).softmax(-1)[0].numpy()
    params = [SamplingParams(0.8, uniform=draw, **settings) for draw in np.arange(0.5, 1000) / 1000]
    drawn = np.bincount([token for token, _ in sample(logits.repeat(1000, 1), params)], minlength=64) / 1000
    assert drawn == pytest.approx(expected, abs=0.002) and not drawn[expected == 0].any()


def test_nans_in_the_cache_fail_the_request(rig):
    session = rig.session()
    session.add("The harbour board signed the lease.")
    rig.engine.pages.tensor.fill_(np.nan)
    with pytest.raises(ModelError, match="not finite"):
        session.ask("Who signed it?")


def test_a_seed_repeats_a_reply(rig):
    session = rig.session()
    first, again, other = (session.ask("Hi", 20, temperature=1, seed=seed, remember=False).text for seed in (1, 1, 2))
    assert first == again != other
