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

template <class T> constexpr bool IS_QUANTIZED = sizeof(T) > sizeof(float);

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
    for_rows(panel[k / GROUP], [&](int row, auto& columns) ALWAYS_INLINE {
      tile.add(x + k + row, depth, columns);
    });
}

#if defined(__AVX512BF16__)
template <int ROWS> INLINE void accumulate(Tile<ROWS>& tile, const BFloat16* x, const BFloat16* panel, int64_t depth) {
  for (int64_t k = 0; k < depth; k += 2) {
    const BFloat16* pairs = panel + k * PANEL;
    prefetch_row(pairs);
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
  auto multiply_tile = [&](int64_t row, auto height) {
    Tile<height> tile;
    accumulate(tile, x + row * p.depth, panel, p.depth);
    float sums[height * PANEL];
    tile.write_to(sums);
    p.finish(sums, row, height, column);
  };
  if constexpr (IS_QUANTIZED<T>) for_tiles<TILE_ROWS / 2>(first, end, multiply_tile);  // more rows are widened first
  else for_fewest_tiles(first, end, multiply_tile);
}

// These two convert rows [first, first + count) of a panel to floats.
[[maybe_unused]] INLINE void widen_rows(const BFloat16* panel, int64_t first, int64_t count, float* wide) {
  panel += first * PANEL;
  for (int64_t at = 0; at < count * PANEL; at += 2 * PANEL) {
    prefetch_row(panel + at);
    for (int lane = 0; lane < PANEL; lane += LANES) {
      Words pairs = read<Words>(panel + at + 2 * lane);
      store(wide + at + lane, (Floats)(pairs << 16));
      store(wide + at + PANEL + lane, (Floats)(pairs & 0xffff0000));
    }
  }
}

template <int BITS> INLINE void widen_rows(const Group<BITS>* panel, int64_t first, int64_t count, float* wide) {
  for (int64_t k = 0; k < count; k += GROUP)
    for_rows(panel[(first + k) / GROUP], [&](int row, auto& columns) ALWAYS_INLINE {
      UNROLL for (int v = 0; v < VECTORS; v++) store(wide + (k + row) * PANEL + v * LANES, columns[v]);
    });
}

// Widens a slice of the panel once for all tiles. Few rows take thin slices, so that the next loads while they compute.
template <class T>
void multiply_widened(const Product& p, const float* x, const T* panel, int64_t column, int64_t first, int64_t end) {
  const int64_t rows = end - first, slice = rows <= 16 ? GROUP : p.depth;
  static thread_local std::vector<float> buffer;
  float *sums = scratch(buffer, (rows + slice) * PANEL), *wide = sums + rows * PANEL;
  std::fill_n(sums, rows * PANEL, 0.0f);
  for (int64_t k = 0; k < p.depth; k += slice) {
    const int64_t count = std::min(slice, p.depth - k);
    widen_rows(panel, k, count, wide);
    for_tiles(0, rows, [&](int64_t row, auto height) {
      Tile<height> tile;
      tile.read_from(sums + row * PANEL);
      tile.multiply(x + (first + row) * p.depth + k, p.depth, 1, wide, count);
      tile.write_to(sums + row * PANEL);
    });
  }
  p.finish(sums, first, rows, column);
}

template <class X, class T> void multiply(const Product& p, const X* x, const T* weights) {
  p.for_panels([&](int64_t column, int64_t first, int64_t end) {
    const T* panel = weights + column * p.depth / (IS_QUANTIZED<T> ? GROUP * PANEL : 1);
    // With 16 registers, widening inside a full tile spills its sums.
    if constexpr (IS_QUANTIZED<T> || (TILE_ROWS == 4 && std::is_same_v<T, BFloat16>))
      if (end - first >= TILE_ROWS) return multiply_widened(p, x, panel, column, first, end);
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
