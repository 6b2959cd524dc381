"""H2O and EpiCache against transformers' eager attention."""

import numpy as np
import pytest
import torch

from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.compression import layer_sensitivity as sensitivity
from evoke_dist.engine.compression.compact_cache import CompactCache, layer_limits
from evoke_dist.engine.executor import executor
from evoke_dist.engine.scheduler.needs import embed
from evoke_dist.policies import make_policy
from tests import tiny
from tests.oracle import Oracle


@pytest.fixture
def reads(monkeypatch):
    """Each chunk and scoring prompt that a cache took in, with its scores afterwards."""
    seen, read = [], CompactCache.read

    async def noted(self, policy, before, new, chunk, prompt, limits):
        await read(self, policy, before, new, chunk, prompt, limits)
        seen.append((chunk.tolist(), [piece.tolist() for piece in prompt], list(self.scores)))

    monkeypatch.setattr(CompactCache, "read", noted)
    return seen


def attention(oracle, tokens):
    """[layers, kv_heads, group, queries, keys]."""
    with torch.inference_mode():
        return torch.stack(oracle.model(torch.tensor([tokens]), output_attentions=True).attentions).unflatten(
            2, (2, 2)
        )[:, 0]


def until_first_drop(session, reads):
    preamble = [int(token) for span in session.inner.transcript.system.spans for token in span.tokens]
    tokens = list(preamble)
    for chunk, prompt, scores in reads:
        tokens += chunk
        if scores[0].shape[1] < len(tokens) - len(preamble):
            return len(preamble), tokens, prompt, torch.tensor(np.stack(scores))


def test_h2o_keeps_the_heaviest_by_accumulated_attention_and_the_latest(rig, tiny_model, reads):
    session = rig.session(budget=512, policy="h2o")
    session.add(tiny.text(900))
    start, tokens, _, scores = until_first_drop(session, reads)
    expected, recent = attention(Oracle(tiny_model), tokens).sum(dim=(2, 3))[..., start:], scores.shape[2] // 2
    heavy = expected[..., :-recent].topk(scores.shape[2] - recent).indices.sort().values
    torch.testing.assert_close(
        scores, torch.cat((expected.gather(2, heavy), expected[..., -recent:]), 2), atol=1e-3, rtol=0
    )
    assert not torch.equal(heavy[0, 0], heavy[0, 1])


@pytest.mark.parametrize(("prompt_chunks", "episode_count"), [(1, 4), (4, 1)])
def test_epicache_keeps_what_the_episodes_prompt_attends_to_most(rig, tiny_model, reads, prompt_chunks, episode_count):
    session = rig.session(budget=512, policy=f"epicache(alpha=0, {episode_count=}, {prompt_chunks=})")
    session.add(tiny.text(900))
    start, tokens, prompt, scores = until_first_drop(session, reads)
    assert (len(prompt) > 1) == (prompt_chunks > 1)
    oracle = Oracle(tiny_model)
    weights = [attention(oracle, tokens + piece)[..., len(tokens) :, start : len(tokens)] for piece in prompt]
    expected = torch.cat(weights, dim=3).amax(dim=(2, 3))
    torch.testing.assert_close(
        scores, expected.gather(2, expected.topk(scores.shape[2]).indices.sort().values), atol=1e-4, rtol=0
    )
    assert (len({repr(prompt) for _, prompt, _ in reads}) > 1) == (episode_count > 1)
    assert session.inner.account.peak_tokens <= 512


def test_a_question_behind_layers_of_different_lengths_matches_transformers(rig, tiny_model, sampled, monkeypatch):
    session, found, forward = rig.session(budget=512, policy="epicache"), [], executor.forward
    session.add(tiny.text(3000))

    def noted(decoder, hot, passes):
        (each,) = passes
        tables, part = hot.of(each.slots[: each.positions[0]]).reshape(2, 2, -1), each.compacted
        pages = [
            np.hstack((t[:, : part.start], own, t[:, part.end :])) for t, own in zip(tables, part.tables, strict=True)
        ]
        found.append((each.tokens.tolist(), [hot.pools[0][table].unbind(2) for table in pages]))
        return forward(decoder, hot, passes)

    monkeypatch.setattr(executor, "forward", noted)
    session.ask("Why?", 1, remember=False)
    tokens, layers = found[-1]
    assert layers[0][0].shape != layers[1][0].shape
    torch.testing.assert_close(sampled[0], Oracle(tiny_model).behind_layers(layers, tokens), atol=1e-3, rtol=0)


def test_layers_are_profiled_once_and_their_budgets_add_up(start, monkeypatch):
    measured, measure = [], sensitivity._measure

    async def noted(*arguments):
        measured.append(await measure(*arguments))
        return measured[-1]

    monkeypatch.setattr(sensitivity, "_measure", noted)
    for name in "ab":
        (session := start().session(name, budget=600, policy="epicache")).add(tiny.text(2000, start=ord(name) - 97))
    ((first, second),) = measured
    assert first == pytest.approx(1) and second < 0.99
    lengths = session.inner.transcript.folded.caches[0].lengths
    room = 600 - session.inner.transcript.system.tokens
    assert sum(lengths) == 2 * make_policy("epicache").folding(room).cache_tokens
    assert lengths[0] == pytest.approx(sum(lengths) / 8, abs=1)


@pytest.mark.parametrize("seed", range(10))
def test_layer_budgets_keep_their_floor_and_their_cap(seed):
    cosines = np.random.default_rng(seed).random(30).astype(np.float32) ** 0.2
    limits = layer_limits(make_policy("epicache").layer_shares(lambda: cosines), 30, 1000, 2000)
    assert sum(limits) == 30_000 and min(limits) >= 249 and max(limits) <= 2000
    assert limits[cosines.argmin()] == max(limits)


def test_episodes_follow_topics_and_keep_their_order_as_turns_are_added():
    def blocks(topics):
        return [
            Summary(at, np.zeros(20, np.int32), embedding=np.eye(4)[topic])
            for at, topic in enumerate(np.repeat(topics, 4))
        ]

    policy = make_policy("epicache")
    first = policy.episodes(blocks([0, 1, 2, 3, 1]), [], 80)
    later = policy.episodes(blocks([0, 1, 2, 3, 1, 3, 3, 0]), [episode.centroid for episode in first], 80)
    topics = [int(episode.centroid.argmax()) for episode in first]
    assert sorted(topics) == [0, 1, 2, 3]
    assert [{int(block.embedding.argmax()) for block in episode.prompt} for episode in later] == [{t} for t in topics]


def test_a_scoring_prompt_is_its_episodes_four_most_central_windows_in_time_order():
    angles = np.repeat([0.3, -0.1, 3, 0.05, -0.3, 0.1, 0], 4)
    blocks = [
        Summary(at, np.zeros(20, np.int32), embedding=np.array([np.cos(angle), np.sin(angle)]))
        for at, angle in enumerate(angles)
    ]
    episodes = make_policy("epicache(episode_count=2)").episodes(blocks, [], 90)
    windows = sorted([block.id // 4 for block in episode.prompt] for episode in episodes)
    assert windows == [np.repeat([1, 3, 5, 6], 4).tolist(), [2] * 4]


def test_a_question_goes_to_its_episode_and_the_others_are_prefetched(rig):
    session = rig.session(budget=400, policy="epicache")
    session.add(tiny.text(3000))
    inner, reached = session.inner, set()
    for block in inner.transcript.in_order()[1].blocks[::5]:
        stats = session.ask(block.text[:100], 1, remember=False).stats
        caches, embedding = inner.transcript.folded.caches, rig.engine.start(embed([block.text[:100]])).result()[0]
        nearest = max(caches, key=lambda cache: cache.centroid @ embedding)
        assert [cache for cache in caches if cache.keys[0] in inner.account.blocks] == [nearest]
        assert not reached or nearest in reached or stats.prefetched_tokens == len(nearest.span)
        reached.add(nearest)
        rig.engine.store.prefetcher.wait_until_idle(10)
    assert len(reached) > 1
