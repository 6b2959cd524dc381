"""Runs in vLLM's environment: real vLLM on a CPU, with torch standing in for the kernels that its wheel lacks."""

import copy
import ctypes
import os

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",  # or vLLM turns Triton off for having no driver
)

import numpy as np
import torch
import vllm
from vllm import _cpu_ops
from vllm.distributed.parallel_state import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

from tests.engine_calls import answer_calls


def write(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    slots = slot_mapping[: len(key)]
    blocks, places = slots[slots >= 0] // key_cache.shape[2], slots[slots >= 0] % key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[blocks, :, places] = new[: len(slots)][slots >= 0]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, sliding_window, **_):
    for start, end, length, table in zip(
        query_start_loc, query_start_loc[1:], seq_lens.tolist(), block_table, strict=False
    ):
        blocks = table[: -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        seen = torch.ones(int(end - start), length, dtype=torch.bool).tril(length - int(end - start))
        if sliding_window > 0:
            seen = seen.triu(length - int(end - start) - sliding_window + 1)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def convolve(x, states, weight, bias, activation, conv_state_indices):
    state = states[conv_state_indices]
    output = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation=activation)
    states[conv_state_indices] = state
    return output[..., 0]


class Copies(DeviceRuntime, CopyEngine, CopyStream):
    """Stands in for the DMA between a GPU and the CPU tier."""

    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, device_to_cpu, **_):
        engine = Copies()
        engine.device_to_cpu = device_to_cpu
        return engine

    def new_stream(self):
        return Copies()

    def new_batch(self, num_ops):
        return CopyBatch(*np.zeros((3, num_ops), np.uint64))

    def submit(self, batch, num_ops):
        for at in range(num_ops):
            ctypes.memmove(int(batch.dst_ptrs[at]), int(batch.src_ptrs[at]), int(batch.sizes[at]))

    def done(self):
        return True

    wait_for_compute = make_compute_wait = wait_for = abort = synchronize = elapsed_seconds = lambda *_: None


DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, "Copies")
causal_conv1d.causal_conv1d_update_cpu = convolve
torch.ops._C.init_cpu_memory_env = lambda *_: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: torch.zeros(1)
_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write, attend

SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 2048,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 64 << 20,
    "distributed_executor_backend": "uni",
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "disable_log_stats": False,
}


class Server:
    def __init__(self, **settings):
        self.llm = vllm.LLM(**copy.deepcopy(SETTINGS) | settings)
        self.llm.apply_model(lambda model: model.logits_processor.register_forward_hook(self.keep_logits))

    def keep_logits(self, module, arguments, logits):
        self.logits = logits[-1].tolist()

    def generate(self, max_tokens, reset=False, adapter=None, **prompt):
        if reset:
            assert self.llm.reset_prefix_cache(reset_connector=True)
        greedy = vllm.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        lora = adapter and LoRARequest("adapter", 1, adapter)
        (output,) = self.llm.generate(prompt, greedy, lora_request=lora, use_tqdm=False)
        engine = self.llm.llm_engine
        while engine.engine_core.engine_core.scheduler.has_requests():  # as a server does, until all is saved
            engine.step()
        return {"text": output.outputs[0].text, "logits": self.logits, "cached": output.num_cached_tokens}

    def stop(self):
        self.llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


answer_calls(Server)
