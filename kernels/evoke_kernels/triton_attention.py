"""Paged attention in Triton. It applies RoPE to keys as it reads them, and its results are deterministic.

It computes the cosines and sines, because a row of the RoPE table has as many bytes as the key and the value. `rope`
is [DIM]: each pair's frequency, and then its scale.

Each program handles one KV head of one sequence. Its rows are that head's queries, ordered by token, then by GQA group.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_MASKED = tl.constexpr(-1e30)
SPLIT_SLOTS = tl.constexpr(128)  # a split of the context is a multiple of this
# Triton compiles a kernel again for each alignment of a pointer or an integer, and these vary from call to call.
_UNSPECIALIZED = ["query_positions", "pages", "first_pages", "positions", "rows", "slots", "window"]
_UNSPECIALIZED += ["pages_batch", "pages_head", "positions_batch", "positions_head"]


@triton.jit
def _token(row: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) // HEADS * (rows // GROUP) + row // GROUP


@triton.jit
def _query_index(row: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """A row's index among the query heads of all tokens."""
    return (_token(row, rows, HEADS, GROUP) * HEADS + tl.program_id(1) % HEADS) * GROUP + row % GROUP


@triton.jit
def _queries(
    queries: tl.tensor, query_positions: tl.tensor, row: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, DOT: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Loads the rows' two halves, their positions (-1 for padding), and their indices among all query heads."""
    token = _token(row, rows, HEADS, GROUP)
    index = _query_index(row, rows, HEADS, GROUP)
    half = tl.arange(0, HALF)[None, :]
    at, inside = queries + index[:, None] * DIM + half, (row < rows)[:, None] & (half < DIM // 2)
    first, second = tl.load(at, inside, 0.0).to(DOT), tl.load(at + DIM // 2, inside, 0.0).to(DOT)
    return first, second, tl.load(query_positions + token, row < rows, -1), index


@triton.jit
def _seen_slots(
    query_positions: tl.tensor, positions: tl.tensor, end_row: tl.tensor, rows: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The last position that the rows before `end_row` see, and how many slots can lie up to it.

    Positions rise by at least one from slot to slot. So the padding of a batch's shorter sequences costs no work.
    """
    latest = tl.load(query_positions + _token(tl.minimum(end_row, rows) - 1, rows, HEADS, GROUP))
    return latest, tl.minimum(slots, latest - tl.load(positions) + 1)


@triton.jit
def _cos_sin(angle: tl.tensor) -> tuple[tl.tensor, ...]:
    """The GPU's fast instructions are accurate only near 0, so whole turns are taken off first: 2 pi in two parts."""
    turns = tl.floor(angle * 0.15915494309189535 + 0.5)
    angle = angle - turns * 6.28125 - turns * 0.0019353071795864769
    if _IS_INTERPRETED:
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        cos, sin = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    return cos, sin


@triton.jit
def _keys(
    pool: tl.tensor, page: tl.tensor, position: tl.tensor, visible: tl.tensor, rope: tl.tensor, DIM: tl.constexpr,
    HALF: tl.constexpr, DOT: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    half = tl.arange(0, HALF)[None, :]
    inside = visible[:, None] & (half < DIM // 2)
    at = pool + page[:, None] * (2 * DIM) + half
    first, second = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + DIM // 2, inside, 0.0).to(tl.float32)
    frequency, scale = tl.load(rope + half, half < DIM // 2, 0.0), tl.load(rope + DIM // 2 + half, half < DIM // 2, 0.0)
    cos, sin = _cos_sin(tl.where(visible, position, 0).to(tl.float32)[:, None] * frequency)
    cos, sin = cos * scale, sin * scale
    return (first * cos - second * sin).to(DOT), (second * cos + first * sin).to(DOT)


@triton.jit
def _scores(
    first: tl.tensor, second: tl.tensor, query_at: tl.tensor, key_first: tl.tensor, key_second: tl.tensor,
    position: tl.tensor, window: tl.tensor, DIM: tl.constexpr, CAP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    products = tl.dot(first, tl.trans(key_first), input_precision="ieee")
    products = tl.dot(second, tl.trans(key_second), products, input_precision="ieee")
    age = query_at[:, None] - position[None, :]
    seen = (age >= 0) & (age < window)
    scores = products * (DIM**-0.5)
    if CAP > 0:
        scores = CAP - 2 * CAP / (tl.exp(scores * (2 / CAP)) + 1)
    return tl.where(seen, scores, _MASKED), seen


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def attend(
    queries: tl.tensor, query_positions: tl.tensor, pool: tl.tensor, pages: tl.tensor, first_pages: tl.tensor,
    positions: tl.tensor, rope: tl.tensor, outputs: tl.tensor, totals: tl.tensor, rows: tl.tensor, slots: tl.tensor,
    pages_batch: tl.tensor, pages_head: tl.tensor, positions_batch: tl.tensor, positions_head: tl.tensor,
    window: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    DOT: tl.constexpr, ROWS: tl.constexpr, SLOTS: tl.constexpr, CAP: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to one split of the context. Stores outputs [query heads, splits, DIM], and log-sum-exps in `totals`."""
    batch, head, split = tl.program_id(1) // HEADS, tl.program_id(1) % HEADS, tl.program_id(2)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 2 * HALF)[None, :]
    pages += batch * pages_batch + head * pages_head
    positions += batch * positions_batch + head * positions_head
    end_row = (tl.program_id(0) + 1) * ROWS
    latest, seen_slots = _seen_slots(query_positions, positions, end_row, rows, slots, HEADS, GROUP)
    split_slots = SPLIT_SLOTS * tl.cdiv(seen_slots, SPLIT_SLOTS * tl.num_programs(2))
    begin = split * split_slots
    if split > 0 and begin >= seen_slots:
        tl.store(totals + _query_index(row, rows, HEADS, GROUP) * tl.num_programs(2) + split, _MASKED, row < rows)
        return
    first, second, query_at, index = _queries(queries, query_positions, row, rows, HEADS, GROUP, DIM, HALF, DOT)
    if first_pages is not None:
        pool += tl.load(first_pages + head).to(tl.int64) * (2 * DIM)
    top, total = tl.full([ROWS], _MASKED, tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, 2 * HALF], tl.float32)
    for start in range(begin, tl.minimum(seen_slots, begin + split_slots), SLOTS):
        slot = start + tl.arange(0, SLOTS)
        position = tl.load(positions + slot, slot < slots, 1 << 30)
        visible = position <= latest
        page = tl.load(pages + slot, slot < slots, 0).to(tl.int64)
        key_first, key_second = _keys(pool, page, position, visible, rope, DIM, HALF, DOT)
        values = tl.load(pool + page[:, None] * (2 * DIM) + DIM + column, visible[:, None] & (column < DIM), 0.0)
        scores, seen = _scores(first, second, query_at, key_first, key_second, position, window, DIM, CAP)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.where(seen, tl.exp(scores - new_top[:, None]), 0.0), tl.exp(top - new_top)
        total, top = total * rescale + tl.sum(weights, 1), new_top
        acc = tl.dot(weights.to(DOT), values.to(DOT), acc * rescale[:, None], input_precision="ieee")
    total = tl.maximum(total, 1e-30)
    part = index * tl.num_programs(2) + split
    tl.store(totals + part, top + tl.log(total), row < rows)
    tl.store(outputs + part[:, None] * DIM + column, acc / total[:, None], (row < rows)[:, None] & (column < DIM))


@triton.jit(do_not_specialize=["pages", "positions", "slots", "pages_head", "positions_head"])
def gather_rotated(
    pool: tl.tensor, pages: tl.tensor, positions: tl.tensor, rope: tl.tensor, keys: tl.tensor, values: tl.tensor,
    slots: tl.tensor, pages_head: tl.tensor, positions_head: tl.tensor, DIM: tl.constexpr, HALF: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """Copies a tile of slots into keys and values [kv_heads, slots, DIM], and rotates the keys."""
    head, slot = tl.program_id(1), tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    page = tl.load(pages + head * pages_head + slot, slot < slots, 0).to(tl.int64)
    position = tl.load(positions + head * positions_head + slot, slot < slots, 0)
    first, second = _keys(pool, page, position, slot < slots, rope, DIM, HALF, tl.float32)
    half, column, row = (
        tl.arange(0, HALF)[None, :],
        tl.arange(0, 2 * HALF)[None, :],
        (head * slots + slot)[:, None] * DIM,
    )
    tl.store(keys + row + half, first, (slot < slots)[:, None] & (half < DIM // 2))
    tl.store(keys + row + DIM // 2 + half, second, (slot < slots)[:, None] & (half < DIM // 2))
    inside = (slot < slots)[:, None] & (column < DIM)
    tl.store(values + row + column, tl.load(pool + page[:, None] * (2 * DIM) + DIM + column, inside), inside)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tl.tensor, part_totals: tl.tensor, outputs: tl.tensor, totals: tl.tensor, splits: tl.tensor,
    DIM: tl.constexpr, HALF: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Combines one query head's splits, weighted by their log-sum-exps."""
    index, split, column = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, 2 * HALF)
    logs = tl.load(part_totals + index * splits + split, split < splits, _MASKED)
    weights = tl.exp(logs - tl.max(logs))
    inside = (logs > _MASKED)[:, None] & (column < DIM)[None, :]  # an empty split has stored no output
    found = tl.load(parts + (index * splits + split)[:, None] * DIM + column[None, :], inside, 0.0)
    tl.store(outputs + index * DIM + column, tl.sum(found * weights[:, None], 0) / tl.sum(weights), column < DIM)
    tl.store(totals + index, tl.max(logs) + tl.log(tl.sum(weights)))


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "mass"])
def gather_mass(
    queries: tl.tensor, query_positions: tl.tensor, pool: tl.tensor, pages: tl.tensor, first_pages: tl.tensor,
    positions: tl.tensor, rope: tl.tensor, mass: tl.tensor, totals: tl.tensor, rows: tl.tensor, slots: tl.tensor,
    pages_batch: tl.tensor, pages_head: tl.tensor, positions_batch: tl.tensor, positions_head: tl.tensor,
    window: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    DOT: tl.constexpr, ROWS: tl.constexpr, SLOTS: tl.constexpr, CAP: tl.constexpr, PEAK: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulates the attention weights that slots received. It needs the log-sum-exps from `attend`.

    A sequence's programs take its tiles of slots in turn.
    """
    batch, head = tl.program_id(1) // HEADS, tl.program_id(1) % HEADS
    pages += batch * pages_batch + head * pages_head
    positions += batch * positions_batch + head * positions_head
    mass += tl.program_id(1).to(tl.int64) * slots
    if first_pages is not None:
        pool += tl.load(first_pages + head).to(tl.int64) * (2 * DIM)
    latest, seen_slots = _seen_slots(query_positions, positions, rows, rows, slots, HEADS, GROUP)
    for first_slot in range(tl.program_id(0) * SLOTS, seen_slots, tl.num_programs(0) * SLOTS):
        slot = first_slot + tl.arange(0, SLOTS)
        position = tl.load(positions + slot, slot < slots, 1 << 30)
        page = tl.load(pages + slot, slot < slots, 0).to(tl.int64)
        key_first, key_second = _keys(pool, page, position, position <= latest, rope, DIM, HALF, DOT)
        gathered = tl.load(mass + slot, slot < slots, 0.0)
        for start in range(0, rows, ROWS):
            row = start + tl.arange(0, ROWS)
            first, second, query_at, index = _queries(queries, query_positions, row, rows, HEADS, GROUP, DIM, HALF, DOT)
            scores, seen = _scores(first, second, query_at, key_first, key_second, position, window, DIM, CAP)
            weights = tl.where(seen, tl.exp(scores - tl.load(totals + index, row < rows, 0.0)[:, None]), 0.0)
            gathered = tl.maximum(gathered, tl.max(weights, 0)) if PEAK else gathered + tl.sum(weights, 0)
        tl.store(mass + slot, gathered, slot < slots)
