"""A replay gives what its function gives, on inputs that the recording never saw."""

import pytest
import torch
from torch.nn import functional

from evoke_dist.model.modules.recording import as_one
from evoke_dist.model.modules.replays import Replays

WEIGHT = torch.linspace(-1, 1, 24).view(6, 1, 4)
pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def inference():
    with torch.inference_mode():
        yield


def changed_in_place(x):
    total = torch.zeros(6)
    count = torch.tensor(1.0)
    for row in x.T:
        total += row * count
        count.add_(1)
    copy = x.clone()
    copy[:, 1] = total
    return [total, copy.T]


def chosen(x):
    values, indices = x.softmax(dim=-1).topk(2)
    return [WEIGHT.exp()[indices].sum(dim=1) * values[:, :1, None], x.half()]


REPEATABLE = {
    "in place": changed_in_place,
    "chosen": chosen,
    "convolution": lambda x: [functional.conv1d(x[None], WEIGHT, x[:, 0], groups=6)],
    "the input and a constant": lambda x: [x[1:], WEIGHT * 2],
}
READING_VALUES = {
    "branch": lambda x: [x + 1 if x[0, 0] > 0 else x - 1],
    "list": lambda x: [x * x[0].tolist()[0]],
    "array": lambda x: [x * float(x.numpy()[0, 0])],
    "mask": lambda x: [x[x > 0]],
    "tensor as an index": lambda x: [x[x[0].argmax()]],
    "unique": lambda x: [x.round().unique()],
}


@pytest.mark.parametrize("name", REPEATABLE | READING_VALUES)
def test_results_are_the_functions_and_python_runs_again_only_if_it_reads_values(name):
    function = (REPEATABLE | READING_VALUES)[name]
    replays = Replays()
    calls = []

    def counted(x):
        calls.append(x)
        return function(x)

    inputs = torch.randn(8, 6, 5, generator=torch.Generator().manual_seed(0))
    results = [replays.run(name, counted, x) for x in inputs]  # a later replay must not change an earlier result
    torch.testing.assert_close(results, [function(x) for x in inputs])
    assert len(calls) == (1 if name in REPEATABLE else len(inputs))


def test_a_function_that_changes_a_lasting_tensor_is_not_replayed():
    replays = Replays()
    count = torch.zeros(1)
    results = [replays.run("count", lambda x: [x * count.add_(1)], torch.ones(1))[0].item() for _ in range(3)]
    assert results == [1, 2, 3]


def test_a_call_that_is_recorded_as_one_runs_each_time_and_may_replay_too():
    outer = Replays()
    inner = Replays()
    factors = iter([2.0, 3.0, 4.0])

    def scaled(x):
        return inner.run("square", lambda y: [y * y], x * next(factors))[0]

    results = [outer.run("all", lambda x: [as_one(scaled, x + 1) - x], torch.ones(1))[0].item() for _ in range(3)]
    assert results == [15, 35, 63]
