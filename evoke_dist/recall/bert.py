"""A BERT encoder on the native kernels. It pads no text, and needs none of transformers' slow imports."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor

from evoke_kernels import Linear, NativeKernels
from evoke_kernels.encoder import EncoderLayer, LayerNorm, NativeEncoder

_FILE = "model.safetensors"


def is_plain_bert(config: Any, folder: Path) -> bool:
    """Whether `Bert` computes what transformers would, and the checkpoint has the names that transformers writes."""
    if config.model_type != "bert" or config.hidden_act != "gelu" or config.is_decoder:
        return False
    if config.hidden_size % config.num_attention_heads or hasattr(config, "quantization_config"):
        return False
    if hasattr(config, "transformers_weights") or not (folder / _FILE).exists():
        return False
    with safe_open(folder / _FILE, "pt") as file:
        names = file.keys()
    return "embeddings.LayerNorm.weight" in names


class Bert:
    def __init__(self, config: Any, folder: Path, kernels: NativeKernels) -> None:
        self._path = folder / _FILE
        self._kernels = kernels
        self._hidden = config.hidden_size
        self._words = self._table("word", config.vocab_size)
        self._types = self._table("token_type", config.type_vocab_size)
        self._positions = self._table("position", config.max_position_embeddings)
        layers = [self._layer(index, config.intermediate_size) for index in range(config.num_hidden_layers)]
        input_norm = self._norm("embeddings")
        self._encoder = NativeEncoder(kernels, input_norm, layers, config.num_attention_heads, config.layer_norm_eps)

    def __call__(self, batch: Mapping[str, Tensor]) -> Tensor:
        """From a tokenizer's padded batch to its states [texts, tokens, hidden], which are 0 for the padding."""
        # numpy does these small steps, because torch's threads would wait for the cores on which the kernels' spin.
        is_token = batch["attention_mask"].numpy() > 0
        x = self._words[batch["input_ids"].numpy()[is_token]]
        x += self._types[batch["token_type_ids"].numpy()[is_token] if "token_type_ids" in batch else 0]
        x += self._positions[is_token.nonzero()[1]]
        states = np.zeros((*is_token.shape, self._hidden), np.float32)
        states[is_token] = self._encoder(torch.from_numpy(x), is_token.sum(axis=1).tolist()).numpy()
        return torch.from_numpy(states)

    def _layer(self, index: int, inner: int) -> EncoderLayer:
        name = f"encoder.layer.{index}"
        hidden = self._hidden
        return EncoderLayer(
            qkv=self._linear([f"{name}.attention.self.{part}" for part in ("query", "key", "value")], hidden, hidden),
            output=self._linear([f"{name}.attention.output.dense"], hidden, hidden),
            attention_norm=self._norm(f"{name}.attention.output"),
            up=self._linear([f"{name}.intermediate.dense"], inner, hidden),
            down=self._linear([f"{name}.output.dense"], hidden, inner),
            mlp_norm=self._norm(f"{name}.output"),
        )

    def _linear(self, names: list[str], outputs: int, inputs: int) -> Linear:
        weight = torch.cat([self._read(f"{name}.weight", outputs, inputs) for name in names])
        bias = torch.cat([self._read(f"{name}.bias", outputs) for name in names])
        return self._kernels.linear(weight, bias)

    def _norm(self, name: str) -> LayerNorm:
        weight = self._read(f"{name}.LayerNorm.weight", self._hidden)
        bias = self._read(f"{name}.LayerNorm.bias", self._hidden)
        return weight, bias

    def _table(self, kind: str, rows: int) -> NDArray[np.float32]:
        return self._read(f"embeddings.{kind}_embeddings.weight", rows, self._hidden).numpy()

    def _read(self, name: str, *shape: int) -> Tensor:
        with safe_open(self._path, "pt") as file:
            tensor: Tensor = file.get_tensor(name).to(torch.float32, copy=True)  # the file may be overwritten
        if tensor.shape != shape:
            raise ValueError(f"its tensor {name} is {tuple(tensor.shape)}, but its config needs {shape}")
        return tensor
