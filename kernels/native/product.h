// What linear.cpp and integer_linear.cpp share: the layout of quantized weights, and the split of a product into tasks.
#pragma once

#include <algorithm>

#include "threads.h"
#include "tile.h"

constexpr int GROUP = 32;  // as in quantization.py

// The next GROUP weights of each of a panel's columns. A word has several codes, the first in its lowest bits.
template <int BITS> struct Group {
  Float16 scales[PANEL];
  uint32_t words[GROUP * BITS / 32][PANEL];
};

// Asks for the weights that lie a little past one row of a panel.
INLINE void prefetch_row(const void* row) {
  constexpr int64_t AHEAD_BYTES = 8192;
  for (int line = 0; line < PANEL * 4; line += 64) __builtin_prefetch(static_cast<const char*>(row) + AHEAD_BYTES + line);
}

struct Product {
  int64_t rows, depth, columns;
  const float *bias, *residual;
  float* out;

  // Calls body(column, first row, end row) on all threads, for each panel and band of rows. A thread gets adjacent
  // panels, so its prefetches run from one into the next.
  template <class Body> void for_panels(Body body) const {
    constexpr int64_t BAND = 128;
    const int64_t panels = (columns + PANEL - 1) / PANEL, bands = (rows + BAND - 1) / BAND;
    parallel_for(panels * bands, [&](int64_t task) {
      const int64_t first = task / panels * BAND;
      body(task % panels * PANEL, first, std::min(rows, first + BAND));
    });
  }

  // Writes a panel's sums [count][PANEL] for some rows, with the bias and the residual.
  NOINLINE void finish(const float* sums, int64_t first, int64_t count, int64_t column) const {
    const int64_t width = std::min<int64_t>(PANEL, columns - column);
    for (int64_t row = first; row < first + count; row++, sums += PANEL) {
      int64_t at = row * columns + column, c = 0;
      for (; c + LANES <= width; c += LANES)
        store(out + at + c,
              load(sums + c) + (bias ? load(bias + column + c) : Floats{}) + (residual ? load(residual + at + c) : Floats{}));
      for (; c < width; c++) out[at + c] = sums[c] + (bias ? bias[column + c] : 0.0f) + (residual ? residual[at + c] : 0.0f);
    }
  }
};

#if defined(__AVX2__)
void multiply_integers(const Product& product, const float* x, const void* weights, int64_t dtype);
#endif
