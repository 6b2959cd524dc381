"""The Triton kernels against the reference: on a GPU if there is one, else in Triton's interpreter."""

import pytest
import torch

from evoke_kernels import PageTable, ReferenceKernels
from tests.kernels.test_native import turns

ON_GPU = torch.cuda.is_available()
gpu = pytest.importorskip("evoke_kernels.gpu")
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]  # the interpreter's bfloat16 is wrong
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
TRITON, REFERENCE = gpu.TritonKernels(DEVICE, torch.float32), ReferenceKernels(DEVICE, torch.float32)
pytestmark = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True)
def on_the_device():
    torch.manual_seed(0)
    with DEVICE:
        yield


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_soft_cap(dtype, tokens):
    pool, slots = 2 * torch.randn(40, 2, 32, dtype=dtype), torch.arange(40, dtype=torch.int32)
    given = torch.randn(tokens, 2, 32, dtype=dtype), slots[-tokens:], pool, PageTable(slots[None], slots[None])
    found, expected = (each.attend(*given, turns(40, 32), soft_cap=1.5) for each in (TRITON, REFERENCE))
    torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize(("tokens", "dim"), [(1, 32), (20, 32), (9, 512)])
def test_learned_sinks(dtype, tokens, dim):
    pool, pages = torch.randn(80, 2, dim, dtype=dtype), torch.arange(80, dtype=torch.int32).view(2, 40)
    table = PageTable(pages, pages[0].expand(2, -1), True)
    given = torch.randn(tokens, 4, dim, dtype=dtype), pages[0, -tokens:], pool, table, turns(40, dim), None
    sinks, masses = torch.tensor([-3.0, 2.0, 4.0, 6.0]), torch.zeros(2, 2, 40)
    expected = REFERENCE.attend(*given, masses[0], sinks=sinks)
    for mass in (None, masses[1]):
        torch.testing.assert_close(TRITON.attend(*given, mass, sinks=sinks), expected, atol=TOLERANCES[dtype], rtol=0)
    torch.testing.assert_close(*masses, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize(("tokens", "slots", "dim", "window"), [(20, 20, 32, None), (9, 70, 80, None), (9, 70, 32, 37)])
def test_a_prefill_at_the_end_of_its_table_is_fused_unless_a_window_hides_keys(dtype, tokens, slots, dim, window):
    pool, pages = torch.randn(200, 2, dim, dtype=dtype), torch.randperm(200, dtype=torch.int32)[: 2 * slots].view(2, -1)
    positions = torch.arange(5, 5 + slots, dtype=torch.int32)
    given = (
        torch.randn(tokens, 6, dim, dtype=dtype),
        positions[-tokens:],
        pool,
        PageTable(pages, positions.expand(2, -1), True),
    )
    found, expected = (each.attend(*given, turns(80, dim), window) for each in (TRITON, REFERENCE))
    torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("tokens", [1, 20])
def test_keys_are_rotated_as_the_table_says_at_far_positions_with_a_scale_and_unrotated_channels(dtype, tokens):
    frequencies = 500000 ** -(torch.arange(16) / 16) * (torch.arange(16) < 12)
    angles = torch.arange(131072)[:, None] * frequencies
    table = 1.14 * torch.cat((angles.cos(), angles.sin()), dim=-1)
    pages, positions = torch.arange(64, dtype=torch.int32), torch.arange(131008, 131072, dtype=torch.int32)
    pool, queries = torch.randn(64, 2, 32, dtype=dtype), torch.randn(tokens, 2, 32, dtype=dtype)
    given = queries, positions[-tokens:], pool, PageTable(pages[None], positions[None], True), table
    torch.testing.assert_close(TRITON.attend(*given), REFERENCE.attend(*given), atol=TOLERANCES[dtype], rtol=0)


def test_rowwise_kernels(dtype):
    x, positions, table = torch.randn(5, 7, 24, dtype=dtype), torch.randint(99, (5,), dtype=torch.int32), turns(99, 24)
    close = {"atol": TOLERANCES[dtype], "rtol": 0}
    torch.testing.assert_close(TRITON.swiglu(x.view(5, -1)), REFERENCE.swiglu(x.view(5, -1)), **close)
    torch.testing.assert_close(
        TRITON.rope(x[:, :3], positions, table), REFERENCE.rope(x[:, :3], positions, table), **close
    )
    pages, pools = torch.randperm(30, dtype=torch.int32)[:10].view(2, 5), torch.zeros(2, 30, 2, 24, dtype=dtype)
    for kernels, pool in zip((TRITON, REFERENCE), pools, strict=True):
        kernels.write(pool, pages, x[:, 3:5], x[:, 5:])
    assert torch.equal(*pools)


@pytest.mark.parametrize(
    ("tokens", "slots", "kv_heads", "group", "dim", "window", "peak"),
    [
        (1, 1, 1, 1, 8, None, False),
        (1, 300, 2, 3, 64, None, False),
        (3, 290, 2, 4, 80, 37, True),
        (70, 200, 2, 3, 64, None, True),
        (19, 90, 1, 7, 128, 37, False),
    ],
)
def test_attention_and_its_mass(dtype, tokens, slots, kv_heads, group, dim, window, peak):
    pool, own = torch.randn(2000, 2, dim, dtype=dtype), torch.arange(600, 600 + tokens, dtype=torch.int32)
    pages = torch.randperm(2000, dtype=torch.int32)[: kv_heads * slots].view(kv_heads, slots)
    kept = [torch.cat((torch.randperm(600)[: slots - tokens].sort().values, own)) for _ in range(kv_heads)]
    queries, table = torch.randn(tokens, kv_heads * group, dim, dtype=dtype), PageTable(pages, torch.stack(kept).int())
    arguments, masses = (queries, own, pool, table, turns(700, dim), window), torch.full((2, kv_heads, slots), 0.01)
    ours, expected = TRITON.attend(*arguments, masses[0], peak), REFERENCE.attend(*arguments, masses[1], peak)
    torch.testing.assert_close(ours, expected, atol=TOLERANCES[dtype], rtol=0)
    torch.testing.assert_close(*masses, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_a_batch_gives_each_token_its_own_working_set_and_never_reads_its_padding(dtype, kernels):
    pool, table = torch.randn(2000, 2, 32, dtype=dtype), turns(200, 32)
    pages, places = torch.randperm(1999, dtype=torch.int32)[:1536].view(3, 2, 256), torch.tensor([0, 199, 77]).int()
    positions, queries = torch.arange(256, dtype=torch.int32).expand_as(pages), torch.randn(3, 6, 32, dtype=dtype)
    pool[1999] = torch.nan
    pages[positions > places[:, None, None]] = 1999
    ours = kernels.attend(
        queries, places, pool, PageTable(pages, positions), table, None, mass := torch.zeros(3, 2, 256)
    )
    for row, place in enumerate(places.tolist()):
        own, got = PageTable(pages[row, :, : place + 1], positions[row, :, : place + 1]), torch.zeros(2, 256)
        expected = REFERENCE.attend(queries[[row]], places[[row]], pool, own, table, None, got[:, : place + 1])
        torch.testing.assert_close((ours[[row]], mass[row]), (expected, got), atol=TOLERANCES[dtype], rtol=0)


def test_a_short_sequence_in_a_graphs_table_costs_and_gives_the_same_however_far_it_is_padded(dtype, monkeypatch):
    pool, first_pages = torch.randn(600, 2, 32, dtype=dtype), torch.tensor([300, 0], dtype=torch.int32)
    queries, places, table = torch.randn(1, 4, 32, dtype=dtype), torch.tensor([140], dtype=torch.int32), turns(200, 32)
    slots, tiles, keys = torch.randint(300, (1024,), dtype=torch.int32), [], gpu.triton_attention._keys
    if not ON_GPU:
        monkeypatch.setattr(gpu.triton_attention, "_keys", lambda *given: tiles.append(1) or keys(*given))

    def attend(kernels, padded):
        pages, mass = slots[:padded].expand(1, 2, -1), torch.zeros(1, 2, padded)
        own = PageTable(pages, torch.arange(padded, dtype=torch.int32).expand_as(pages), first_pages=first_pages)
        tiles.clear()
        return kernels.attend(queries, places, pool, own, table, None, mass), mass[..., :256], len(tiles)

    found = attend(TRITON, 1024)
    torch.testing.assert_close(found, attend(TRITON, 256), atol=0, rtol=0)
    torch.testing.assert_close(found[:2], attend(REFERENCE, 256)[:2], atol=TOLERANCES[dtype], rtol=0)
    assert ON_GPU or found[2] == 12  # 3 tiles of each of 2 heads, for the output and for the mass


@pytest.mark.parametrize("bits", [0, 8, 4])
@pytest.mark.parametrize(("rows", "tokens", "dim"), [(3, 45, 64), (1, 1, 6), (2, 64, 80)])
def test_packing_gives_the_references_bytes_and_unpacking_its_pages(dtype, bits, rows, tokens, dim):
    pool = (torch.randn(400, 2, dim) * 10 ** torch.empty(dim).uniform_(-3, 2)).to(dtype)
    pages = torch.randperm(400, dtype=torch.int32)[: rows * tokens].view(rows, tokens)
    payload = TRITON.pack(pool, pages, bits)
    assert torch.equal(payload, REFERENCE.pack(pool, pages, bits))
    pools = torch.zeros(2, *pool.shape, dtype=dtype)
    TRITON.unpack(pools[0], pages, payload, bits)
    REFERENCE.unpack(pools[1], pages, payload, bits)
    assert torch.equal(*pools)
