// Kernels that process each token independently: RMSNorm, SwiGLU, RoPE, and writing KV.
#include <algorithm>
#include <cmath>

#include "simd.h"
#include "kernels.h"

namespace {

template <class Body> void for_rows(int64_t rows, Body body) {
  constexpr int64_t TASK_ROWS = 16;
  parallel_for((rows + TASK_ROWS - 1) / TASK_ROWS, [&](int64_t task) {
    for (int64_t row = task * TASK_ROWS; row < std::min(rows, (task + 1) * TASK_ROWS); row++) body(row);
  });
}

}  // namespace

EXPORT void evoke_rms_norm(const float* x, int64_t rows, int64_t width, const float* weight, double epsilon,
                           float* out) {
  for_rows(rows, [=](int64_t row) {
    const float* from = x + row * width;
    float scale = 1.0f / std::sqrt(dot(from, from, width) / width + static_cast<float>(epsilon));
    for (int64_t i = 0; i < width; i++) out[row * width + i] = from[i] * scale * weight[i];
  });
}

// out[rows][width] = silu(gate) * up, where each row of x is the gate, then up.
EXPORT void evoke_swiglu(const float* x, int64_t rows, int64_t width, float* out) {
  for_rows(rows, [=](int64_t row) {
    const float *gate = x + row * 2 * width, *up = gate + width;
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES)
      store(out + row * width + i, load(gate + i) * load(up + i) / (exponential(-load(gate + i)) + 1.0f));
    for (; i < width; i++) out[row * width + i] = gate[i] * up[i] / (std::exp(-gate[i]) + 1.0f);
  });
}

// Returns 0 and does nothing if a position is outside the RoPE table.
EXPORT int64_t evoke_rope(const float* x, int64_t rows, int64_t row_stride, int64_t heads, int64_t dim,
                          const int32_t* positions, const float* turns, int64_t turn_count, float* out) {
  if (std::any_of(positions, positions + rows, [=](int32_t at) { return at < 0 || at >= turn_count; })) return 0;
  for_rows(rows, [=](int64_t row) {
    const float* turn = turns + positions[row] * dim;
    for (int64_t head = 0; head < heads; head++) {
      const float* from = x + row * row_stride + head * dim;
      float* to = out + (row * heads + head) * dim;
      for_vectors(dim / 2, [&](int64_t d, int lanes) ALWAYS_INLINE {
        const Rotated turned = rotated(from + d, turn + d, dim / 2, lanes);
        store(to + d, turned.low, lanes);
        store(to + dim / 2 + d, turned.high, lanes);
      });
    }
  });
  return 1;
}

// Writes keys and values [rows][heads][dim] into the pages listed in table[heads][rows].
// Returns 0 and does nothing if a page is outside the pool.
EXPORT int64_t evoke_write(const float* keys, int64_t key_stride, const float* values, int64_t value_stride,
                           int64_t rows, int64_t heads, int64_t dim, const int32_t* table, void* pool,
                           int64_t pool_pages, int64_t dtype) {
  if (std::any_of(table, table + heads * rows, [=](int32_t page) { return page < 0 || page >= pool_pages; })) return 0;
  with_element(dtype, [&](auto* type) {
    for_rows(rows, [=](int64_t row) {
      for (int64_t head = 0; head < heads; head++) {
        auto* page = static_cast<decltype(type)>(pool) + table[head * rows + row] * 2 * dim;
        for (int64_t i = 0; i < dim; i++) narrow(keys[row * key_stride + head * dim + i], page + i);
        for (int64_t i = 0; i < dim; i++) narrow(values[row * value_stride + head * dim + i], page + dim + i);
      }
    });
  });
  return 1;
}
