"""Runs in vLLM's environment: real vLLM on a CPU, with torch standing in for the kernels that its wheel lacks.

Each line of input is a request, and each is answered on a line that begins with `>`.
"""

import importlib.util
import json
import os
import sys

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",  # or vLLM turns Triton off for having no driver
)

import torch
import vllm
from vllm import _cpu_ops


def write(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    slots = slot_mapping[: len(key)]
    blocks, places = slots[slots >= 0] // key_cache.shape[2], slots[slots >= 0] % key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[blocks, :, places] = new[: len(slots)][slots >= 0]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for start, end, length, table in zip(
        query_start_loc, query_start_loc[1:], seq_lens.tolist(), block_table, strict=False
    ):
        blocks = table[: -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        seen = torch.ones(int(end - start), length, dtype=torch.bool).tril(length - int(end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda *_: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: torch.zeros(1)
_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write, attend

assert importlib.util.find_spec("ray") is None
model, url = sys.argv[1:]
llm = vllm.LLM(
    model,
    dtype="float32",
    enforce_eager=True,
    max_model_len=2048,
    max_num_batched_tokens=512,
    max_num_seqs=2,
    kv_cache_memory_bytes=64 << 20,
    enable_prefix_caching=False,
    distributed_executor_backend="uni",
    compilation_config={"custom_ops": ["none"]},
    kernel_config={"enable_jit_warmup": False},
    kv_transfer_config=vllm.config.KVTransferConfig(
        kv_connector="EvokeConnector",
        kv_connector_module_path="evoke_dist.integrations.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"url": url},
    ),
)
for line in sys.stdin:
    if (request := json.loads(line)).pop("reset", False):
        assert llm.reset_prefix_cache(reset_connector=True)
    (output,) = llm.generate(
        request, vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True), use_tqdm=False
    )
    print(f"\n>{json.dumps([output.outputs[0].text, output.num_cached_tokens])}", flush=True)
llm.llm_engine.engine_core.shutdown()
