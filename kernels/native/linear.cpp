// Matrix multiplication. Weights stay in their stored dtype, and sums are float32.
//
// Weights come in panels of PANEL output columns: [panels][depth][PANEL], or for bfloat16
// [panels][depth / 2][PANEL][2], where one shift or mask widens a whole vector. Each output is summed in the
// same order whatever the number of rows, so a row's result does not depend on its batch.
//
// A quantized panel is [depth / GROUP] of `Group`. A code times its scale is exact in float32.
#include "kernels.h"
#include "product.h"

namespace {

// Calls body(k, columns) with each of the group's rows, as floats.
template <int BITS, class Body> INLINE void for_rows(const Group<BITS>& group, Body body) {
  constexpr int CODES = 32 / BITS;
  Floats scale[VECTORS], columns[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++) scale[v] = load(group.scales + v * LANES);
  for (int word = 0; word < GROUP / CODES; word++) {
    prefetch_row(group.words[word]);
    UNROLL for (int code = 0; code < CODES; code++) {
      UNROLL for (int v = 0; v < VECTORS; v++) {
        Integers top = (Integers)(read<Words>(group.words[word] + v * LANES) << (32 - BITS * (code + 1)));
        columns[v] = __builtin_convertvector(top >> (32 - BITS), Floats) * scale[v];
      }
      body(word * CODES + code, columns);
    }
  }
}

template <int ROWS, class T> INLINE void accumulate(Tile<ROWS>& tile, const float* x, const T* panel, int64_t depth) {
  tile.multiply(x, depth, 1, panel, depth);
}

template <int ROWS> INLINE void accumulate(Tile<ROWS>& tile, const float* x, const BFloat16* panel, int64_t depth) {
  for (int64_t k = 0; k < depth; k += 2) {
    const BFloat16* pairs = panel + k * PANEL;
    if (ROWS < TILE_ROWS) prefetch_row(pairs);
    Floats columns[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = (Floats)(read<Words>(pairs + 2 * v * LANES) << 16);
    tile.add(x + k, depth, columns);
    UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = (Floats)(read<Words>(pairs + 2 * v * LANES) & 0xffff0000);
    tile.add(x + k + 1, depth, columns);
  }
}

template <int ROWS, int BITS>
INLINE void accumulate(Tile<ROWS>& tile, const float* x, const Group<BITS>* panel, int64_t depth) {
  for (int64_t k = 0; k < depth; k += GROUP)
    for_rows(panel[k / GROUP], [&](int row, auto& columns) __attribute__((always_inline)) {
      tile.add(x + k + row, depth, columns);
    });
}

#if defined(__AVX512BF16__)
template <int ROWS> INLINE void accumulate(Tile<ROWS>& tile, const BFloat16* x, const BFloat16* panel, int64_t depth) {
  for (int64_t k = 0; k < depth; k += 2) {
    const BFloat16* pairs = panel + k * PANEL;
    if (ROWS == TILE_ROWS) prefetch_row(pairs);  // for short tiles, the hardware prefetcher does better
    __m512i columns[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = _mm512_loadu_si512(pairs + 2 * v * LANES);
    UNROLL for (int r = 0; r < ROWS; r++) {
      __m512i pair = _mm512_set1_epi32(read<int32_t>(x + r * depth + k));
      UNROLL for (int v = 0; v < VECTORS; v++)
        tile.sums[r][v] = _mm512_dpbf16_ps(tile.sums[r][v], (__m512bh)pair, (__m512bh)columns[v]);
    }
  }
}
#endif

template <class X, class T>
void multiply_panel(const Product& p, const X* x, const T* panel, int64_t column, int64_t first, int64_t end) {
  for_tiles(first, end, [&](int64_t row, auto height) {
    Tile<height> tile;
    accumulate(tile, x + row * p.depth, panel, p.depth);
    float sums[height * PANEL];
    tile.write_to(sums);
    for (int r = 0; r < height; r++) p.finish(sums + r * PANEL, row + r, column);
  });
}

[[maybe_unused]] const float* widened(const BFloat16* panel, int64_t depth) {
  static thread_local std::vector<float> buffer;
  float* wide = scratch(buffer, depth * PANEL);
  for (int64_t at = 0; at < depth * PANEL; at += 2 * PANEL) {
    prefetch_row(panel + at);
    for (int lane = 0; lane < PANEL; lane += LANES) {
      Words pairs = read<Words>(panel + at + 2 * lane);
      store(wide + at + lane, (Floats)(pairs << 16));
      store(wide + at + PANEL + lane, (Floats)(pairs & 0xffff0000));
    }
  }
  return wide;
}

template <int BITS> const float* widened(const Group<BITS>* panel, int64_t depth) {
  static thread_local std::vector<float> buffer;
  float* wide = scratch(buffer, depth * PANEL);
  for (int64_t k = 0; k < depth; k += GROUP)
    for_rows(panel[k / GROUP], [&](int row, auto& columns) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < VECTORS; v++) store(wide + (k + row) * PANEL + v * LANES, columns[v]);
    });
  return wide;
}

template <class X, class T> void multiply(const Product& p, const X* x, const T* weights) {
  constexpr bool IS_QUANTIZED = sizeof(T) > sizeof(float);
  p.for_panels([&](int64_t column, int64_t first, int64_t end) {
    const T* panel = weights + column * p.depth / (IS_QUANTIZED ? GROUP * PANEL : 1);
    // With 16 registers, widening inside a full tile spills its sums: for many rows, widen the panel once.
    if constexpr (IS_QUANTIZED || (TILE_ROWS == 4 && std::is_same_v<T, BFloat16>))
      if (end - first > 2 * TILE_ROWS) return multiply_panel(p, x, widened(panel, p.depth), column, first, end);
    multiply_panel(p, x, panel, column, first, end);
  });
}

}  // namespace

EXPORT int64_t evoke_panel_columns() { return PANEL; }

// out[rows][columns] = x[rows][depth] * weights + bias + residual. With `may_round`, x may be rounded to bfloat16, or to
// 8 bits for quantized weights.
EXPORT void evoke_linear(const float* x, int64_t rows, int64_t depth, void* weights, int64_t dtype,
                         int64_t columns, [[maybe_unused]] int64_t may_round, const float* bias,
                         const float* residual, float* out) {
  Product product{rows, depth, columns, bias, residual, out};
#if defined(__AVX2__)
  if (may_round && dtype >= INT8) return multiply_integers(product, x, weights, dtype);
#endif
  if (dtype == INT8) return multiply(product, x, static_cast<const Group<8>*>(weights));
  if (dtype == INT4) return multiply(product, x, static_cast<const Group<4>*>(weights));
#if defined(__AVX512BF16__)
  if (may_round && dtype == BFLOAT16) {
    static thread_local std::vector<BFloat16> buffer;
    BFloat16* rounded = scratch(buffer, rows * depth);
    parallel_for((rows + 31) / 32, [&](int64_t task) {
      for (int64_t i = task * 32 * depth, end = std::min(rows, task * 32 + 32) * depth; i < end; i++)
        narrow(x[i], rounded + i);
    });
    return multiply(product, rounded, static_cast<const BFloat16*>(weights));
  }
#endif
  with_element(dtype, [&](auto* type) { multiply(product, x, static_cast<decltype(type)>(weights)); });
}
