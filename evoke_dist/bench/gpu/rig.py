"""The engine and transformers, on the same random weights."""

import importlib.metadata
import itertools
import platform
import tempfile
from typing import Any, cast

import torch
import transformers

from evoke_client.api import calls
from evoke_client.api.requests import Addition, Question, SessionOptions
from evoke_client.api.results import Reply
from evoke_dist.bench.gpu import stand_ins
from evoke_dist.engine.engine import Engine
from evoke_dist.model.architecture import Architecture
from evoke_dist.model.decoder import Decoder
from evoke_dist.model.loading import Model
from evoke_dist.model.paths import read_architecture
from evoke_dist.model.template import ChatTemplate
from evoke_kernels import CheckedKernels, ReferenceKernels, best_kernels

Result = dict[str, Any]  # a part's figures; a check adds "passed"

ON_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_CUDA else "cpu")
_HOT_TOKENS = 128 * 1024  # enough for the largest batch: 16 GiB at the 8B shape
_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_LLAMA_3: dict[str, Any] = {"model_type": "llama", "max_position_embeddings": 16384, "rope_theta": 500000.0}
_CONFIGS: dict[str, dict[str, Any]] = {
    "8b": dict(zip(_FIELDS, (32, 4096, 14336, 32, 8), strict=True), vocab_size=128256, initializer_range=0.01),
    "tiny": dict(zip(_FIELDS, (2, 64, 96, 4, 2), strict=True), vocab_size=2048, initializer_range=0.1),
}


class _Weights(dict[str, torch.Tensor]):
    def read(self, name: str, *_: int) -> torch.Tensor:
        return self[name]


class Rig:
    def __init__(self, shape: str) -> None:
        self.is_tiny, self.storage, self._numbers = shape == "tiny", stand_ins.MemoryStorage(), itertools.count()
        config, dtype = _LLAMA_3 | _CONFIGS[shape], torch.float32 if self.is_tiny else torch.bfloat16
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        with DEVICE:
            peer_config = transformers.AutoConfig.for_model(**config)
            self.peer = transformers.AutoModelForCausalLM.from_config(peer_config, dtype=dtype).eval()
        self.peer.lm_head.weight.data[stand_ins.VOCABULARY :] /= 4  # so that replies use tokens that have a text
        kernels = best_kernels(DEVICE, dtype) if ON_CUDA else CheckedKernels(ReferenceKernels(DEVICE, dtype), dtype)
        kernels.capturable |= not ON_CUDA  # so that a CPU decodes through the graphs' buffers too
        self.shape, weights = read_architecture(shape, config), cast(Any, _Weights(self.peer.state_dict()))
        decoder = Decoder(cast(Architecture, self.shape), weights, kernels, self.shape.window_tokens)
        template = ChatTemplate(shape, stand_ins.tokenizer())
        model = Model(shape, decoder, template, dtype, frozenset(), "random", _HOT_TOKENS)
        with tempfile.TemporaryDirectory() as folder:
            self.engine = Engine(model, cast(Any, self.storage), stand_ins.embedder(folder), prefetch_bytes=0)
        self.engine.pages.tensor.fill_(torch.nan)  # reading a page that was never written then fails a check
        self.synchronize()
        device = torch.cuda.get_device_name() if ON_CUDA else f"cpu ({platform.machine()})"
        self.setting: Result = {"shape": shape, "device": device, "dtype": str(dtype), "cuda": torch.version.cuda}
        self.setting["python"] = platform.python_version()
        for name in ("torch", "triton", "transformers"):
            self.setting[name] = next((each.version for each in importlib.metadata.distributions(name=name)), None)
        self.limits = dict[str, float]()  # the device's, once they are measured

    def session(self, budget: int, text: str = "", **options: Any) -> SessionOptions:
        """Opens a new session. With `text`, it also adds a source called "text"."""
        session = SessionOptions(str(next(self._numbers)), budget, **options)
        self.call(calls.Open(session))
        if text:
            self.call(calls.Add(session, Addition(text, "text")))
        return session

    def call(self, call: calls.EngineCall[calls.T]) -> calls.T:
        result = self.engine.submit(call).result()
        self.synchronize()  # a restore returns before its copies end
        return result

    def ask(self, session: SessionOptions, text: str, max_tokens: int = 4, remember: bool = False) -> Reply:
        return self.call(calls.Ask(session, Question(text, max_tokens, remember)))

    def synchronize(self) -> None:
        if ON_CUDA:
            torch.cuda.synchronize()
