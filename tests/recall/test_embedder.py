import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from evoke_client.errors import ModelError
from evoke_dist.recall.bert import Bert
from evoke_dist.recall.embedder import Embedder
from evoke_dist.recall.encoder import load_states
from tests import tiny

TEXTS = ["A short one.", "A text that is a good deal longer, so that the other is padded."]
POOLED = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(dim=0),
    "mean": lambda states: states.mean(dim=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(dim=0) / len(states) ** 0.5,
    "weightedmean": lambda states: sum(place * each for place, each in enumerate(states, 1)),
}


@pytest.fixture
def saved(tmp_path, tiny_embedder):
    folder = Path(shutil.copytree(tiny_embedder, tmp_path / "embedder"))
    (folder / "1_Pooling").mkdir()

    def saved(pooling, prefix=""):
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
        (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"document": prefix}}))
        return Embedder(folder, torch.device("cpu"))

    return saved


def check(embedder, folder, modes, prefix=""):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder)
    for text, found in zip(TEXTS, embedder(TEXTS), strict=True):
        states = model(torch.tensor([tokenizer.encode(prefix + text)])).last_hidden_state[0].detach()
        expected = torch.cat([POOLED[mode](states[len(tokenizer.encode(prefix)) :]) for mode in modes])
        assert len(expected) == embedder.width
        torch.testing.assert_close(torch.tensor(found).float(), expected / expected.norm(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("modes", [*([mode] for mode in POOLED), ["mean_sqrt_len_tokens", "cls", "mean"]])
def test_an_embedder_is_pooled_as_it_was_saved(saved, tiny_embedder, modes):
    check(saved({"pooling_mode": modes if len(modes) > 1 else modes[0]}), tiny_embedder, modes)


def test_the_older_flags_mean_the_same_and_another_pooling_has_another_fingerprint(saved, tiny_embedder):
    older = saved({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    check(older, tiny_embedder, ["cls"])
    assert older.fingerprint == saved({"pooling_mode": "cls"}).fingerprint != saved({}).fingerprint
    with pytest.raises(ModelError, match="pools by 'attention'"):
        saved({"pooling_mode": "attention"})


def test_a_prefix_can_be_left_out_of_the_pooling(saved, tiny_embedder):
    check(saved({"pooling_mode": "mean", "include_prompt": False}, "Text:\n"), tiny_embedder, ["mean"], "Text:\n")


@pytest.mark.parametrize(("activation", "head_width"), [("gelu", 10), ("gelu", 56), ("relu", 10)])
def test_the_native_encoder_and_transformers_modules_give_the_models_states(tmp_path, activation, head_width):
    sizes = {"hidden_size": 2 * head_width, "num_attention_heads": 2, "intermediate_size": 50, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=tiny.VOCABULARY, hidden_act=activation, **sizes)
    torch.manual_seed(0)
    model = transformers.BertModel(config).eval()
    for parameter in model.parameters():  # so that biases, norms and attention all matter
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    tokenizer, states, _ = load_states(tmp_path, torch.device("cpu"))
    assert isinstance(states, Bert) == (activation == "gelu")
    batch = tokenizer(["a", tiny.text(130), *TEXTS], padding=True, return_token_type_ids=True, return_tensors="pt")
    batch["token_type_ids"][:, 3:] = 1
    is_token = batch["attention_mask"] > 0
    with torch.inference_mode():
        expected = model(**batch).last_hidden_state[is_token]
        torch.testing.assert_close(states(batch)[is_token], expected, atol=0.05, rtol=0)  # the weights are bfloat16
