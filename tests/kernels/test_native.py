"""Every native build that this processor runs, against the torch reference."""

import shutil

import pytest
import torch

import evoke_kernels
from evoke_kernels import NativeKernels, PageTable, ReferenceKernels, libraries

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
REFERENCE = ReferenceKernels(CPU, torch.float32)


@pytest.fixture(scope="module", autouse=True)
def on_several_threads(tmp_path_factory):
    """A library's thread pool never shrinks, so these tests load their own copies and leave other tests one thread."""
    folder = tmp_path_factory.mktemp("kernels")
    copies = {build: shutil.copy(libraries._path(build), folder) for build in libraries.runnable_builds()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(libraries, "_path", copies.get)
        libraries.load.cache_clear()
        for build in copies:
            libraries.load(build).evoke_use_threads(2)
        yield
    libraries.load.cache_clear()


@pytest.fixture(params=libraries.runnable_builds())
def build(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def native(build):
    return NativeKernels(build, torch.float32)


def turns(count, dim):
    angles = torch.arange(count)[:, None] * 10000 ** -(torch.arange(0, dim, 2) / dim)
    return torch.cat((angles.cos(), angles.sin()), dim=-1)


def test_the_native_kernels_are_built_and_chosen():
    assert evoke_kernels.best_kernels(CPU, torch.bfloat16).name.startswith("native")


def test_the_reference_serves_and_says_why_when_nothing_was_built(monkeypatch):
    monkeypatch.setattr(libraries, "_path", lambda build: None)
    assert "not built" in evoke_kernels.best_kernels(CPU, torch.bfloat16).name


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 576, 960), (7, 33, 5), (15, 64, 49), (300, 130, 100)])
def test_linear(native, stored, rows, inputs, outputs):
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs).to(stored)
    bias, residual = torch.randn(outputs), torch.randn(rows, outputs)
    for offset, extra in ((None, None), (bias, residual)):
        expected = REFERENCE.linear(weight, offset)(x, extra)
        torch.testing.assert_close(native.linear(weight, offset)(x, extra), expected, atol=2e-4, rtol=1e-5)


def test_bfloat16_linear_is_close_and_independent_of_the_batch(build):
    x, weight = torch.randn(141, 256), torch.randn(100, 256).bfloat16() / 16
    multiply = NativeKernels(build, torch.bfloat16).linear(weight, None)
    torch.testing.assert_close(multiply(x), x @ weight.float().T, atol=1e-2, rtol=0)
    assert torch.equal(multiply(x), torch.cat([multiply(row[None]) for row in x]))


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (40, 70), (3, 6)])
def test_rowwise_kernels(native, rows, width):
    x, weight = torch.randn(rows, width) * 40, torch.randn(width)
    torch.testing.assert_close(native.rms_norm(x, weight, 1e-5), REFERENCE.rms_norm(x, weight, 1e-5))
    torch.testing.assert_close(native.swiglu(x), REFERENCE.swiglu(x))
    heads, positions = torch.randn(rows, 5, width)[:, 1:4], torch.randint(500, (rows,), dtype=torch.int32)
    table = turns(500, width)
    torch.testing.assert_close(native.rope(heads, positions, table), REFERENCE.rope(heads, positions, table))


@pytest.mark.parametrize("dtype", DTYPES)
def test_write_rounds_as_torch_does(native, dtype):
    keys, values = (torch.randn(50, 3, 24) * 10 ** torch.empty(50, 3, 24).uniform_(-9, 6) for _ in range(2))
    pages = torch.randperm(200, dtype=torch.int32)[:150].view(3, 50)
    ours, expected = torch.zeros(200, 2, 24, dtype=dtype), torch.zeros(200, 2, 24, dtype=dtype)
    native.write(ours, pages, keys, values)
    REFERENCE.write(expected, pages, keys, values)
    assert torch.equal(ours, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize(
    ("tokens", "slots", "kv_heads", "group", "dim"),
    [
        (1, 1, 1, 1, 8),
        (1, 300, 3, 3, 64),
        (1, 129, 2, 4, 80),
        (1, 290, 1, 7, 128),
        (1, 40, 2, 2, 6),
        (2, 2, 2, 1, 6),
        (70, 333, 2, 3, 64),
        (19, 90, 1, 7, 128),
    ],
)
def test_attention_and_its_mass(native, dtype, window, tokens, slots, kv_heads, group, dim):
    pool = torch.randn(2000, 2, dim).to(dtype)
    pages = torch.randperm(2000, dtype=torch.int32)[: kv_heads * slots].view(kv_heads, slots)
    # Each head keeps its own tokens, with gaps between their positions; the queries' own tokens come last.
    own = torch.arange(600, 600 + tokens)
    kept = [torch.cat((torch.randperm(600)[: slots - tokens].sort().values, own)) for _ in range(kv_heads)]
    table = PageTable(pages, torch.stack(kept).int())
    arguments = (torch.randn(tokens, kv_heads * group, dim) * 2, own.int(), pool, table, turns(700, dim), window)
    ours, expected = torch.ones(kv_heads, slots), torch.ones(kv_heads, slots)
    rounding = 0.03 * (dtype == torch.bfloat16 and tokens > 1 and native.name.endswith("bf16"))
    found = native.attend(*arguments, ours)
    torch.testing.assert_close(found, REFERENCE.attend(*arguments, expected), atol=3e-5 + rounding, rtol=0)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=rounding)
    assert ours.sum().item() == pytest.approx(kv_heads * (slots + tokens * group), rel=1e-4 + rounding / 10)
    if tokens > 5:  # a prefill may be split anywhere
        assert torch.equal(native.attend(arguments[0][3:], own[3:].int(), *arguments[2:]), found[3:])
    ours, expected = torch.zeros(kv_heads, slots), torch.zeros(kv_heads, slots)
    native.attend(*arguments, ours, peak=True)
    REFERENCE.attend(*arguments, expected, peak=True)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=rounding)


@pytest.mark.parametrize("tokens", [1, 30])
def test_a_learned_sink_takes_weight_like_a_key_without_a_value(native, tokens):
    pool, pages = torch.randn(400, 2, 16), torch.arange(400, dtype=torch.int32).view(2, 200)
    queries, sinks = torch.randn(tokens, 4, 16), torch.tensor([-3.0, 4.0, 6.0, 200.0])
    given = queries, pages[0, -tokens:], pool, PageTable(pages, pages[0].expand(2, -1)), turns(200, 16) * 0
    seen = pages[0, -tokens:, None, None] + 1  # with a table of zeros, every key's score is 0
    expected = REFERENCE.attend(*given).view(tokens, 4, 16) * seen / (seen + sinks.exp()[:, None])
    for kernels in (native, REFERENCE):
        torch.testing.assert_close(kernels.attend(*given, sinks=sinks), expected.flatten(1), atol=1e-5, rtol=0)
    given, masses = (*given[:-1], turns(200, 16), None), torch.zeros(2, 2, 200)
    found, expected = native.attend(*given, masses[0], sinks=sinks), REFERENCE.attend(*given, masses[1], sinks=sinks)
    torch.testing.assert_close((found, masses[0]), (expected, masses[1]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [0, 8, 4])
@pytest.mark.parametrize(("rows", "tokens", "dim"), [(6, 45, 64), (1, 1, 6), (3, 64, 80)])
def test_packing_gives_the_references_bytes_and_unpacking_its_pages(native, dtype, bits, rows, tokens, dim):
    pool = (torch.randn(400, 2, dim) * 10 ** torch.empty(dim).uniform_(-3, 2)).to(dtype)
    pages = torch.randperm(400, dtype=torch.int32)[: rows * tokens].view(rows, tokens).sort().values
    payload = native.pack(pool, pages, bits)
    assert torch.equal(payload, REFERENCE.pack(pool, pages, bits))
    ours, expected = torch.zeros_like(pool), torch.zeros_like(pool)
    native.unpack(ours, pages, torch.cat((payload[:1], payload))[1:], bits)  # as it arrives: unaligned
    REFERENCE.unpack(expected, pages, payload, bits)
    assert torch.equal(ours, expected)
    with pytest.raises(ValueError, match="bytes"):
        native.unpack(ours, pages, payload[1:], bits)


@pytest.mark.parametrize(("bits", "error", "smaller"), [(8, 0.01, 1.8), (4, 0.12, 3.3)])
def test_codecs_survive_key_channels_100_times_larger_than_the_rest(native, bits, error, smaller):
    pool, pages = torch.randn(320, 2, 64), torch.arange(320, dtype=torch.int32).view(8, 40)
    pool[:, 0, [3, 40]] *= 100
    pool[:, 0, 17] += 100
    restored = torch.empty_like(pool := pool.bfloat16())
    native.unpack(restored, pages, payload := native.pack(pool, pages, bits), bits)
    assert ((restored - pool).float().std(dim=0) / pool.float().std(dim=0)).max() < error
    assert pool.nbytes / len(payload) > smaller


@pytest.mark.parametrize("tokens", [1, 40])
def test_attention_is_the_same_on_any_number_of_threads(build, tokens, tmp_path):
    """The scores grow along the keys, so that every run of keys has a new highest one."""
    pool = (torch.randn(2700, 2, 64) * torch.linspace(0.1, 2, 900).repeat(3)[:, None, None]).bfloat16()
    pages = torch.arange(2700, dtype=torch.int32).view(3, 900)
    given = torch.randn(tokens, 9, 64), pages[0, -tokens:], pool, PageTable(pages, pages[0].expand(3, -1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(libraries, "_path", {"own": shutil.copy(libraries._path(build), tmp_path)}.get)
        library = libraries.load.__wrapped__("own")
    kernels = NativeKernels(build, torch.bfloat16)
    kernels.library = library
    found = []
    for threads in (1, 2, 5):
        library.evoke_use_threads(threads)
        mass = torch.zeros(3, 900)
        found.append((kernels.attend(*given, turns(900, 64), None, mass), mass))
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=0, rtol=0)
    mass = torch.zeros(3, 900)
    torch.testing.assert_close(found[0][0], REFERENCE.attend(*given, turns(900, 64), None, mass), atol=0.03, rtol=0)
    torch.testing.assert_close(found[0][1], mass, atol=1e-4, rtol=0.05)


def test_indices_outside_the_pool_are_refused(native):
    pool, x, zero = torch.zeros(4, 2, 8), torch.zeros(1, 1, 8), torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(IndexError):
        native.write(pool, zero + 4, x, x)
    with pytest.raises(IndexError):
        native.attend(x, zero[0], pool, PageTable(zero - 1, zero), turns(2, 8))
    with pytest.raises(IndexError):
        native.rope(x, zero[0] + 2, turns(2, 8))


@pytest.mark.parametrize(("bits", "error"), [(8, 0.007), (4, 0.1)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 576, 960), (7, 32, 5), (150, 96, 100)])
def test_quantized_linear_is_near_the_weights_and_does_not_depend_on_its_batch(
    native, bits, error, rows, inputs, outputs
):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    weight[0] = 0
    found, exact = (linear := native.linear(weight, bias, bits))(x), x @ weight.T + bias
    torch.testing.assert_close(found, REFERENCE.linear(weight, bias, bits)(x), atol=2e-4, rtol=0)
    assert 0 < (found - exact).norm() / exact.norm() < error * 1.3 and torch.equal(linear(x[-1:]), found[-1:])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 576, 960), (7, 32, 5), (150, 96, 100)])
def test_a_16_bit_model_multiplies_quantized_weights_by_8_bit_activations(build, bits, rows, inputs, outputs):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    x[0, :32], x[-1, -32:], weight[0] = 0, -3, -4  # the largest codes, which could overflow a 16-bit sum
    linear = NativeKernels(build, torch.bfloat16).linear(weight, bias, bits)
    found, expected = linear(x), REFERENCE.linear(weight, bias, bits)(x)
    assert (found - expected).norm() / expected.norm() < 0.008
    assert torch.equal(found, torch.cat([linear(row[None]) for row in x]))


def test_a_variable_limits_the_instruction_set(monkeypatch):
    monkeypatch.setenv("EVOKE_CPU_KERNELS", "portable")
    assert evoke_kernels.best_kernels(CPU, torch.bfloat16).name == "native portable"
    monkeypatch.setenv("EVOKE_CPU_KERNELS", "sse")
    with pytest.raises(ValueError, match="choose from"):
        libraries.runnable_builds()
