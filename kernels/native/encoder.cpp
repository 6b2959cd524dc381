// What a BERT encoder needs beside its matmuls. Its texts lie one after another in the rows, without padding.
#include <algorithm>
#include <cmath>

#include "threads.h"
#include "tile.h"

namespace {

constexpr int64_t TASK_ROWS = 16;

// x * Phi(x), with formula 7.1.26 of Abramowitz and Stegun for erf, which is good to 2e-7.
INLINE Floats gelu(Floats x) {
  Floats z = maximum(x, -x) * 0.70710678f, t = 1.0f / (z * 0.3275911f + 1.0f);
  Floats series = ((((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
  Floats tail = series * exponential(-z * z) * 0.5f;
  return x * (x > 0 ? 1.0f - tail : tail);
}

// out[rows][columns] = a[rows][depth] times the panels [columns / PANEL][depth][PANEL].
void multiply(const float* a, int64_t stride, int64_t rows, int64_t depth, const float* panels, int64_t columns, float* out) {
  for (int64_t column = 0; column < columns; column += PANEL)
    for_tiles(0, rows, [&](int64_t row, auto height) {
      Tile<height> tile;
      tile.multiply(a + row * stride, stride, 1, panels + column * depth, depth);
      for (int r = 0; r < height; r++) memcpy(out + (row + r) * columns + column, tile.sums[r], sizeof tile.sums[r]);
    });
}

// Turns a row of scores into weights, and returns their sum. The row has room for whole vectors.
INLINE float exponentiate(float* scores, int64_t count, float scale) {
  std::fill(scores + count, scores + (count + LANES - 1) / LANES * LANES, -INFINITY);
  Floats most = load(scores), total{};
  for (int64_t at = LANES; at < count; at += LANES) most = maximum(most, load(scores + at));
  const float peak = highest(most);
  for (int64_t at = 0; at < count; at += LANES) {
    Floats weights = exponential((load(scores + at) - peak) * scale);
    store(scores + at, weights);
    total += weights;
  }
  return sum(total);
}

// One head of one text. A row of `queries` goes on with the keys and the values, which each have `width` numbers too.
void attend_head(const float* queries, int64_t tokens, int64_t width, int64_t dim, float* out) {
  const int64_t slots = (tokens + PANEL - 1) / PANEL * PANEL, channels = (dim + PANEL - 1) / PANEL * PANEL;
  static thread_local std::vector<float> buffer;
  float* keys = scratch(buffer, slots * dim + tokens * (2 * channels + slots + 1));
  float *values = keys + slots * dim, *scores = values + tokens * channels;
  float *mixed = scores + tokens * slots, *totals = mixed + tokens * channels;
  for (int64_t part = 0; part < 3 * tokens; part++)  // they lie far apart, and often in another core's cache
    for (int64_t d = 0; d < dim; d += 16) __builtin_prefetch(queries + part * width + d);
  std::fill(keys, scores, 0.0f);
  for (int64_t t = 0; t < tokens; t++) {
    const float *key = queries + (3 * t + 1) * width, *value = key + width;
    float* column = keys + t / PANEL * PANEL * dim + t % PANEL;
    for (int64_t d = 0; d < dim; d++) column[d * PANEL] = key[d];
    for (int64_t d = 0; d < dim; d += PANEL)
      std::copy_n(value + d, std::min<int64_t>(PANEL, dim - d), values + d * tokens + t * PANEL);
  }
  multiply(queries, 3 * width, tokens, dim, keys, slots, scores);
  for (int64_t t = 0; t < tokens; t++) totals[t] = exponentiate(scores + t * slots, tokens, 1.0f / std::sqrt(float(dim)));
  multiply(scores, slots, tokens, tokens, values, channels, mixed);
  for (int64_t t = 0; t < tokens; t++)
    for (int64_t d = 0; d < dim; d++) out[t * width + d] = mixed[t * channels + d] / totals[t];
}

}  // namespace

// In place.
EXPORT void evoke_layer_norm(float* x, int64_t rows, int64_t width, const float* weight, const float* bias, double epsilon) {
  parallel_for((rows + TASK_ROWS - 1) / TASK_ROWS, [=](int64_t task) {
    for (int64_t row = task * TASK_ROWS; row < std::min(rows, (task + 1) * TASK_ROWS); row++) {
      float* own = x + row * width;
      Floats partial{};
      int64_t i = 0;
      for (; i + LANES <= width; i += LANES) partial += load(own + i);
      float total = sum(partial);
      for (; i < width; i++) total += own[i];
      for (i = 0; i < width; i++) own[i] -= total / width;
      const float scale = 1.0f / std::sqrt(dot(own, own, width) / width + static_cast<float>(epsilon));
      for (i = 0; i < width; i++) own[i] = own[i] * scale * weight[i] + bias[i];
    }
  });
}

// In place.
EXPORT void evoke_gelu(float* x, int64_t rows, int64_t width) {
  parallel_for((rows + TASK_ROWS - 1) / TASK_ROWS, [=](int64_t task) {
    float *at = x + task * TASK_ROWS * width, *end = x + std::min(rows, (task + 1) * TASK_ROWS) * width;
    for (; at + LANES <= end; at += LANES) store(at, gelu(load(at)));
    for (; at < end; at++) *at = gelu(splat(*at))[0];
  });
}

// Each token attends to all of its own text. A row of `projected` has its queries, keys and values, each [heads][dim].
// Text i has the rows from starts[i] to starts[i + 1].
EXPORT void evoke_attend_texts(const float* projected, const int64_t* starts, int64_t texts, int64_t heads, int64_t dim,
                               float* out) {
  const int64_t width = heads * dim;
  parallel_for(texts * heads, [=](int64_t task) {
    const int64_t first = starts[task / heads], tokens = starts[task / heads + 1] - first, channel = task % heads * dim;
    attend_head(projected + 3 * first * width + channel, tokens, width, dim, out + first * width + channel);
  });
}
