import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from evoke_client.errors import InputError, ModelError
from evoke_dist.model.loading import load_model
from tests import tiny
from tests.oracle import Oracle


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "nothing"}, "architecture is 'nothing'"),
        ({"model_type": "gpt2"}, "'gpt2', which uses positions in another way than RoPE"),
        ({"model_type": "hunyuan_v1_dense"}, "'hunyuan_v1_dense', which uses positions in another way than RoPE"),
        ({"model_type": "minimax"}, "'minimax', which has recurrent layers that keep their state in a way"),
        ({"model_type": "opt"}, "'opt', which has no RoPE"),
        ({"model_type": "bloom"}, "'bloom', which does not let its attention be replaced"),
        ({"model_type": "mamba"}, "'mamba', which has no attention layers"),
        ({"model_type": "deepseek_v32"}, "'deepseek_v32', which has layers of type 'indexed_attention'"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "mask that is neither causal"),
        ({"model_type": "gemma4_text", "layer_types": 3}, "its config is not valid"),
        ({"num_attention_heads": 0, "head_dim": None}, "its config is not valid"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "needs custom code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal"),
        ({"hidden_size": 65536, "intermediate_size": 262144, "num_hidden_layers": 200}, "does not fit in cpu memory"),
    ],
)
def test_a_model_is_refused_by_name_from_its_config_alone(tmp_path, tiny_model, change, reason):
    (tmp_path / "config.json").write_text(json.dumps(json.loads(Path(tiny_model, "config.json").read_text()) | change))
    with pytest.raises(ModelError, match=reason) as raised:
        load_model(str(tmp_path), device="cpu")
    assert str(tmp_path) in str(raised.value)


@pytest.mark.parametrize("name", ["nobody/nothing", "/no/such/folder"])
def test_an_unknown_model_is_named(name):
    with pytest.raises(ModelError, match=f"unknown model '{name}'"):
        load_model(name)


def test_damaged_or_missing_weights_are_named(tmp_path, tiny_model):
    weights = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"cannot read .*model\.safetensors"):
        load_model(str(weights.parent))
    weights.unlink()
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        load_model(str(weights.parent))


def test_an_unknown_dtype_is_named(tiny_model):
    with pytest.raises(InputError, match="unknown dtype 'int8'"):
        load_model(tiny_model, dtype="int8")


def test_sharding_does_not_change_the_fingerprint(tmp_path, tiny_model):
    oracle = Oracle(tiny_model)
    oracle.model.save_pretrained(tmp_path, max_shard_size="300KB")
    oracle.tokenizer.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert load_model(str(tmp_path)).fingerprint == load_model(tiny_model).fingerprint


def rewrite(folder, change, name="model.safetensors"):
    save_file(change(load_file(folder / "model.safetensors")), folder / name, {"format": "pt"})


def configure(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def stale_shards(folder):
    rewrite(folder, lambda tensors: {name: -each for name, each in tensors.items()}, "model-1.safetensors")
    shards = dict.fromkeys(load_file(folder / "model-1.safetensors"), "model-1.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def named_file(folder):
    rewrite(folder, lambda tensors: {name: -each for name, each in tensors.items()}, "other.safetensors")
    configure(folder, transformers_weights="other.safetensors")


def head_only(folder):
    rewrite(folder, lambda tensors: {name.replace("model.embed_tokens", "lm_head"): it for name, it in tensors.items()})


def own_head(folder):
    rewrite(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)})


def no_prefix(folder):
    rewrite(folder, lambda tensors: {name.removeprefix("model."): each for name, each in tensors.items()})


@pytest.mark.parametrize("change", [stale_shards, named_file, head_only, own_head, no_prefix])
def test_a_checkpoints_files_and_tensors_are_chosen_as_transformers_chooses_them(start, tmp_path, sampled, change):
    folder = tiny.checkpoint(tmp_path / "model", tie_word_embeddings=True)
    change(Path(folder))
    start(folder).session().ask("Hello", max_tokens=1)
    oracle = Oracle(folder)
    torch.testing.assert_close(sampled[0], oracle.logits(oracle.prompt(("user", "Hello")))[-1], atol=1e-3, rtol=0)


def test_a_token_without_an_embedding_is_refused_only_where_it_is_used(start, tmp_path):
    folder, tokenizer = tiny.checkpoint(tmp_path / "model"), tiny.tokenizer()
    tokenizer.add_tokens([f"<spare{number}>" for number in range(tiny.VOCABULARY + 1 - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    session, oracle = start(folder).session(), Oracle(folder)
    with pytest.raises(InputError, match=f"token {tiny.VOCABULARY}, for which the model has no embedding"):
        session.ask(tokenizer.decode([tiny.VOCABULARY]))
    assert session.ask("Hello", max_tokens=6).text == oracle.greedy(oracle.prompt(("user", "Hello")), 6)
    assert session.ask("Hello", regex="yes|no").text in ("yes", "no")
