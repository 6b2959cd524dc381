// The register tile that every matrix multiplication uses: a few rows times one panel of columns.
#pragma once

#include <type_traits>

#include "simd.h"

constexpr int VECTORS = 3;
constexpr int PANEL = VECTORS * LANES;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int TILE_ROWS = 8;  // 24 accumulators of 32 registers
#else
constexpr int TILE_ROWS = 4;  // 12 of 16
#endif

#define UNROLL _Pragma("GCC unroll 8")

template <int ROWS> struct Tile {
  Floats sums[ROWS][VECTORS] = {};

  // Adds the outer product of a[0], a[stride], ... with one row of the panel. With a PACKING of 2, each word of both
  // is two bfloat16, and both products are added.
  template <int PACKING = 1> INLINE void add(const float* a, int64_t stride, const Floats (&columns)[VECTORS]) {
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int v = 0; v < VECTORS; v++) {
        if constexpr (PACKING == 1) sums[r][v] += splat(a[r * stride]) * columns[v];
#if defined(__AVX512BF16__)
        else sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)(read<uint32_t>(a + r * stride) + Words{}), (__m512bh)columns[v]);
#endif
      }
    }
  }

  // Adds A times the panel [depth][PANEL], where A(r, k) is a[r * row_stride + k * depth_stride].
  template <int PACKING = 1, class T>
  INLINE void multiply(const float* a, int64_t row_stride, int64_t depth_stride, const T* panel, int64_t depth) {
    for (int64_t k = 0; k < depth; k++) {
      Floats columns[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = load(panel + k * PANEL + v * LANES);
      add<PACKING>(a + k * depth_stride, row_stride, columns);
    }
  }

  INLINE void read_from(const float* from) {
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = load(from + r * PANEL + v * LANES);
  }

  INLINE void write_to(float* to) const {
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < VECTORS; v++) store(to + r * PANEL + v * LANES, sums[r][v]);
  }
};

// Covers rows [first, end) with the tallest tiles that fit, calling body(row, height) with a constant height.
template <int ROWS = TILE_ROWS, class Body> INLINE void for_tiles(int64_t first, int64_t end, Body body) {
  for (; first + ROWS <= end; first += ROWS) body(first, std::integral_constant<int, ROWS>{});
  if constexpr (ROWS > 1) for_tiles<ROWS / 2>(first, end, body);
}

// The same, with at most one short tile. That takes more code, and is for operands that should be read only once.
template <int ROWS = TILE_ROWS, class Body> INLINE void for_fewest_tiles(int64_t first, int64_t end, Body body) {
  for (; first + ROWS <= end; first += ROWS) body(first, std::integral_constant<int, ROWS>{});
  if constexpr (ROWS > 1) for_fewest_tiles<ROWS - 1>(first, end, body);
}
