import pytest
import torch

from evoke_dist import InputError, StartRecentCache, StartRecentKVCache
from tests import tiny
from tests.oracle import Oracle


def past(length):
    """Keys whose tokens run along dimension 3, and values along 2."""
    counted = torch.arange(length)
    return [(counted.expand(1, 2, 3, length), counted[:, None].expand(1, 2, length, 3))] * 2


def kept(trimmed):
    (key, value), _ = trimmed
    assert key[0, 0, 0].tolist() == value[0, 0, :, 0].tolist()
    return key[0, 0, 0].tolist()


def test_tuples_are_trimmed_and_none_passes_through():
    cache = StartRecentKVCache(2, 4, k_seq_dim=3)
    assert cache(None) is cache.evict_for_space(None, 3) is cache.evict_range(None, 0, 1) is None
    assert cache(short := past(6)) is short
    assert kept(cache(past(10))) == [0, 1, 6, 7, 8, 9]
    assert kept(cache.evict_for_space(past(5), 3)) == [0, 1, 4]
    assert kept(cache.evict_for_space(past(10), 99)) == [0, 1]
    assert kept(cache.evict_for_space(past(1), 99)) == [0]
    assert kept(cache.evict_range(past(6), 1, 4)) == [0, 4, 5]
    with pytest.raises(InputError, match="of a cache of 6"):
        cache.evict_range(past(6), 4, 7)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("prompt_tokens", [2, 30])
def test_generate_sees_the_first_and_latest_tokens_at_their_places_in_the_cache(tmp_path, family, prompt_tokens):
    oracle = Oracle(tiny.checkpoint(tmp_path, family))
    cache, prompt = StartRecentCache(oracle.model, 4, 12), torch.arange(10, 10 + prompt_tokens)[None]
    output = oracle.model.generate(
        prompt,
        past_key_values=cache,
        min_new_tokens=60,
        max_new_tokens=60,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert cache.layers[0].keys.shape[2] == 16
    logits, layers = oracle.behind([], prompt[0].tolist())
    held = [[(keys[:, :, [at]], values[:, :, [at]]) for keys, values in layers] for at in range(prompt_tokens)]
    for given, token in zip(output.logits, output.sequences[0, prompt_tokens:].tolist(), strict=True):
        torch.testing.assert_close(given[0], logits, atol=1e-3, rtol=0)
        logits, new = oracle.behind(held := held[:4] + held[4:][-12:], [token])
        held.append(new)
