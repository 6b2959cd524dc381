"""Tensor parallelism with two real gloo ranks."""

import psutil
import pytest
import torch

import evoke_dist
from tests import tiny
from tests.model.families import FAMILIES

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96, "stored": torch.float32}


# Gemma's global layers have one KV head, which both ranks keep.
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
CONFIGS = {"qwen2": UNEVEN, "gemma4": FAMILIES["gemma4"] | EXPERTS | UNEVEN | {"pad_token_id": 0}}


@pytest.mark.parametrize(("family", "codec"), [("qwen2", "raw"), ("gemma4", "int8")])
def test_two_ranks_give_one_ranks_tokens_share_its_sessions_and_outlive_a_death(tmp_path, tiny_embedder, family, codec):
    settings = {
        "model": tiny.checkpoint(tmp_path / "model", family, **CONFIGS[family]),
        "embedder": tiny_embedder,
        "codec": codec,
    }
    settings |= {"data_dir": tmp_path / "data", "budget": 512, "threads": 1, "device": "cpu"}

    def write(client, number):
        client.session(f"by {number}").add(tiny.with_fact(1500, FACT, number))
        return ask(client, number).text

    def ask(client, number, max_tokens=24):
        reply = client.session(f"by {number}").ask(QUESTION, max_tokens, remember=False, ignore_eos=True)
        assert any("4711" in block.text for block in reply.recalled) and not reply.stats.recomputed_tokens
        return reply

    with evoke_dist.connect(**settings) as client:
        first, short = write(client, 1), client.complete("Once upon", 40).text
    with evoke_dist.connect(tensor_parallel_size=2, **settings) as client:
        assert (reply := ask(client, 1)).text == first and reply.stats.restored_tokens
        second, whole = write(client, 2), ask(client, 2, 200).text
        assert client.complete("Once upon", 40).text == short
        with pytest.raises(evoke_dist.InputError, match="tensor_parallel_size of 1"):
            client.session("folded", policy="h2o")
        if family == "qwen2":
            engine, stream = (
                client.info().engines[0].name,
                client.session("by 2").stream(QUESTION, 200, False, ignore_eos=True),
            )
            begun, children = next(stream), psutil.Process().children(recursive=True)
            (follower,) = (each for each in children if "FollowerActor" in " ".join(each.cmdline()))
            follower.kill()
            assert begun + "".join(stream) == whole and client.info().engines[0].name != engine
    with evoke_dist.connect(**settings) as client:
        assert ask(client, 2).text == second
