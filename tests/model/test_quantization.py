"""Weights that are quantized at load, and checkpoints that were quantized before."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file

from evoke_client.errors import ModelError
from evoke_dist.model.loading import load_model
from tests import tiny
from tests.model.families import checkpoint
from tests.model.test_loading import configure
from tests.oracle import Oracle

HAS_GPTQMODEL = bool(importlib.util.find_spec("gptqmodel"))


def first_logits(start, folder, sampled, **settings):
    sampled.clear()
    start(folder, dtype="float32", **settings).session(str(settings)).ask(tiny.text(100), remember=False)
    return sampled[0]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_quantized_weights_give_nearly_the_same_logits(start, tmp_path, sampled, family):
    folder = tiny.checkpoint(tmp_path / "model", family)
    exact, int8, int4 = (first_logits(start, folder, sampled, quantization=each) for each in (None, "int8", "int4"))
    assert 0 < (int8 - exact).norm() / exact.norm() < 0.04 < (int4 - exact).norm() / exact.norm() < 0.8


def compressed_tensors(folder, scheme):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.fill_(module.weight.abs().max() / (7 if scheme.startswith("W4") else 127))
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def block_fp8(folder, _):
    tensors, config = load_file(path := Path(folder, "model.safetensors")), Path(folder, "config.json")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 400
        tensors[f"{name}_scale_inv"] = scale.expand([size // 128 for size in tensors[name].shape]).contiguous()
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    save_file(tensors, path, {"format": "pt"})
    described = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": described}))


@pytest.mark.parametrize(
    ("write", "scheme"), [(compressed_tensors, "W4A16"), (compressed_tensors, "FP8_DYNAMIC"), (block_fp8, "fp8")]
)
def test_a_quantized_checkpoint_gives_what_transformers_gives(start, tmp_path, sampled, write, scheme):
    folder = tiny.checkpoint(tmp_path / "model", hidden_size=128, intermediate_size=128, head_dim=64)
    write(folder, scheme)
    oracle = Oracle(folder)
    expected = oracle.logits(oracle.prompt(("user", tiny.text(100))))[-1]
    assert torch.cosine_similarity(first_logits(start, folder, sampled), expected, dim=0) > 0.98
    with pytest.raises(ModelError, match="quantized already"):
        load_model(folder, quantization="int8")


def test_mxfp4_experts_give_the_logits_of_their_values(start, tmp_path, sampled):
    folder, values = checkpoint(tmp_path, "gpt_oss"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors, packed = load_file(path := Path(folder, "model.safetensors")), {}
    for name in [name for name in tensors if "experts" in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors[name].shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        packed[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        packed[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
        tensors[name] = (torch.cat((values, -values))[codes.long()] / 32).flatten(2).mT.contiguous()
    save_file(tensors, path, {"format": "pt"})
    oracle = Oracle(folder)
    expected = oracle.logits(oracle.prompt(("user", tiny.text(100))))[-1]
    save_file(packed | {name: it for name, it in tensors.items() if f"{name}_blocks" not in packed}, path)
    configure(Path(folder), quantization_config={"quant_method": "mxfp4"})
    torch.testing.assert_close(first_logits(start, folder, sampled), expected, atol=2e-3, rtol=0)
    assert 0 < (first_logits(start, folder, sampled, quantization="int8") - expected).norm() / expected.norm() < 0.1


def packed(codes, dim):
    """Eight codes of 4 bits in each int32, the first lowest."""
    words = (codes.movedim(dim, -1).unflatten(-1, (-1, 8)).long() << 4 * torch.arange(8)).sum(-1)
    return words.to(torch.int32).movedim(-1, dim).contiguous()


@pytest.mark.skipif(not HAS_GPTQMODEL, reason="gptqmodel compiles its kernels for minutes, so it is not a dependency")
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_gptq_and_awq_checkpoints_give_the_logits_of_their_values(start, tmp_path, sampled, method):
    folder = tiny.checkpoint(tmp_path / "model", hidden_size=128, intermediate_size=256, head_dim=64)
    tensors, quantized = load_file(path := Path(folder, "model.safetensors")), {}
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        groups = tensors[f"{name}.weight"].T.unflatten(0, (-1, 32))
        scales = (groups.abs().amax(1) / 7).half()
        steps = (groups / scales[:, None]).round()
        tensors[f"{name}.weight"] = (steps * scales[:, None]).flatten(0, 1).T.contiguous()
        codes = steps.flatten(0, 1) + 8
        own = {
            "scales": scales.contiguous(),
            "qzeros": packed(torch.full_like(scales, 7 if method == "gptq" else 8), 1),
        }
        if method == "gptq":
            own |= {"qweight": packed(codes, 0), "g_idx": torch.arange(len(codes), dtype=torch.int32) // 32}
        else:
            own["qweight"] = packed(codes.unflatten(1, (-1, 4, 2)).mT.flatten(1), 1)
        quantized |= {f"{name}.{part}": each for part, each in own.items()}
    save_file(tensors, path, {"format": "pt"})
    oracle = Oracle(folder)
    expected = oracle.logits(oracle.prompt(("user", tiny.text(100))))[-1]
    save_file(quantized | {name: each for name, each in tensors.items() if not name.endswith("_proj.weight")}, path)
    configure(Path(folder), quantization_config={"quant_method": method, "bits": 4, "group_size": 32})
    assert torch.cosine_similarity(first_logits(start, folder, sampled), expected, dim=0) > 0.98


@pytest.mark.skipif(HAS_GPTQMODEL, reason="the library is installed")
def test_a_missing_library_is_named_before_the_download(tmp_path):
    config = Path(tiny.checkpoint(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    Path(tmp_path, "model.safetensors").unlink()
    with pytest.raises(ModelError, match="gptqmodel"):
        load_model(str(tmp_path))
