// Paged attention. Keys are stored before RoPE: each is rotated as it is read, and never written back.
#include <algorithm>
#include <cmath>

#include "kernels.h"
#include "tile.h"

namespace {

constexpr float MASKED = -1e30f;  // the score of a masked key

struct Attention {
  const float* queries;  // [tokens][heads * group][dim], already rotated
  const int32_t* query_positions;
  int64_t tokens, heads, group, dim;
  const int32_t *pages, *positions;  // [heads][length]; positions ascend
  int64_t page_stride, position_stride, length;
  const float* turns;  // the RoPE table: each position's cosines, then its sines
  int64_t window;
  float* out;   // shaped like queries
  float* mass;  // [heads][length], accumulates attention weights; may be null
  int64_t mass_stride;
  bool peak;  // mass keeps each slot's highest weight instead of the sum
  float soft_cap;  // 0 for none

  INLINE float gather(float mass, float more) const { return peak ? std::max(mass, more) : mass + more; }
  INLINE float capped(float score) const { return soft_cap ? soft_cap * std::tanh(score / soft_cap) : score; }
  INLINE Floats capped(Floats scores) const {
    return soft_cap ? soft_cap - 2 * soft_cap / (exponential(scores * (2 / soft_cap)) + 1.0f) : scores;
  }
  float scale() const { return 1.0f / std::sqrt(static_cast<float>(dim)); }
  // How many of a head's keys lie before `position`.
  int64_t before(int64_t head, int64_t position) const {
    const int32_t* row = positions + head * position_stride;
    return std::lower_bound(row, row + length, position) - row;
  }
};

// One KV head's view of the pool. A page is a key, then its value.
template <class T> struct Head {
  const T* pool;
  const int32_t *pages, *positions;
  const float* turns;
  int64_t dim, last;

  Head(const Attention& a, const T* pool, int64_t head)
      : pool(pool), pages(a.pages + head * a.page_stride), positions(a.positions + head * a.position_stride),
        turns(a.turns), dim(a.dim), last(a.length - 1) {}

  INLINE void key(int64_t slot, float* to) const {
    const char* ahead = reinterpret_cast<const char*>(pool + pages[std::min(slot + 12, last)] * 2 * dim);
    for (size_t line = 0; line < 2 * dim * sizeof(T); line += 64) __builtin_prefetch(ahead + line);
    rotate(pool + pages[slot] * 2 * dim, turns + positions[slot] * dim, dim, to);
  }
  INLINE const T* value(int64_t slot) const { return pool + pages[slot] * 2 * dim + dim; }
};

// Attention for one token (split-KV): each run of keys gets its own softmax, and then the runs are merged.
template <class T> void decode(const Attention& a, const T* pool) {
  constexpr int64_t RUN = 128;
  const int64_t dim = a.dim, runs = (a.length + RUN - 1) / RUN, stride = RUN + dim + 2;
  static thread_local std::vector<float> shared;
  float* parts = scratch(shared, a.heads * a.group * runs * stride);  // weights, output, top score, total weight

  parallel_for(a.heads * runs, [&](int64_t task) {
    int64_t h = task / runs, run = task % runs, base = run * RUN;
    int64_t first = std::max(base, a.before(h, a.query_positions[0] - a.window + 1));
    int64_t end = std::min(base + RUN, a.before(h, a.query_positions[0] + 1));
    Head<T> head(a, pool, h);
    auto part = [&](int64_t g) { return parts + ((h * a.group + g) * runs + run) * stride; };
    static thread_local std::vector<float> own;
    float *key = scratch(own, dim), scale = a.scale();

    for (int64_t g = 0; g < a.group; g++) std::fill_n(part(g), RUN, MASKED);
    for (int64_t slot = first; slot < end; slot++) {
      head.key(slot, key);
      for (int64_t g = 0; g < a.group; g++)
        part(g)[slot - base] = a.capped(dot(a.queries + (h * a.group + g) * dim, key, dim) * scale);
    }
    for (int64_t g = 0; g < a.group; g++) {
      float *weights = part(g), *out = weights + RUN, top = *std::max_element(weights, out);
      Floats total{};
      for (int64_t i = 0; i < RUN; i += LANES) {
        Floats weight = exponential(load(weights + i) - top);
        store(weights + i, weight);
        total += weight;
      }
      out[dim] = top;
      out[dim + 1] = sum(total);
      int64_t d = 0;
      for (; d + 4 * LANES <= dim; d += 4 * LANES) {
        Floats sums[4] = {};
        for (int64_t slot = first; slot < end; slot++)
          UNROLL for (int v = 0; v < 4; v++) sums[v] += weights[slot - base] * load(head.value(slot) + d + v * LANES);
        UNROLL for (int v = 0; v < 4; v++) store(out + d + v * LANES, sums[v]);
      }
      std::fill(out + d, out + dim, 0.0f);
      for (int64_t slot = first; d < dim && slot < end; slot++)
        for (int64_t i = d; i < dim; i++) out[i] += weights[slot - base] * widen(head.value(slot)[i]);
    }
  });

  for (int64_t query = 0; query < a.heads * a.group; query++) {
    const float* part = parts + query * runs * stride;
    float top = MASKED, total = 0, *out = a.out + query * dim;
    for (int64_t run = 0; run < runs; run++) top = std::max(top, part[run * stride + RUN + dim]);
    for (int64_t run = 0; run < runs; run++)
      total += std::exp(part[run * stride + RUN + dim] - top) * part[run * stride + RUN + dim + 1];
    std::fill_n(out, dim, 0.0f);
    for (int64_t run = 0; run < runs; run++, part += stride) {
      float share = std::exp(part[RUN + dim] - top) / total;
      for (int64_t d = 0; d < dim; d++) out[d] += share * part[RUN + d];
      if (!a.mass) continue;
      float* mass = a.mass + query / a.group * a.mass_stride + run * RUN;
      for (int64_t i = 0, end = std::min(RUN, a.length - run * RUN); i < end; i++)
        mass[i] = a.gather(mass[i], share * part[i]);
    }
  }
}

// Turns scores[count][PANEL] into probabilities down each column, scaled by `used` (0 for padding columns).
void softmax_columns(float* scores, int64_t count, const float* used) {
  for (int lane = 0; lane < PANEL; lane += LANES) {
    float* column = scores + lane;
    Floats top = splat(MASKED), total{};
    for (int64_t i = 0; i < count; i++) top = maximum(top, load(column + i * PANEL));
    for (int64_t i = 0; i < count; i++) {
      Floats weight = exponential(load(column + i * PANEL) - top);
      store(column + i * PANEL, weight);
      total += weight;
    }
    Floats share = load(used + lane) / total;
    for (int64_t i = 0; i < count; i++) store(column + i * PANEL, load(column + i * PANEL) * share);
  }
}

INLINE float highest(const float* row) {
  Floats top = load(row);
  UNROLL for (int v = 1; v < VECTORS; v++) top = maximum(top, load(row + v * LANES));
  float found = top[0];
  for (int lane = 1; lane < LANES; lane++) found = std::max(found, top[lane]);
  return found;
}

// Attention for PANEL queries of one KV head. Each query has its own SIMD lane, so the softmax never sums across lanes.
template <class T> void prefill_panel(const Attention& a, const T* pool, int64_t h, int64_t first_query, float* mass) {
  constexpr int64_t RUN = 32;
  const int64_t dim = a.dim, count = std::min<int64_t>(PANEL, a.tokens * a.group - first_query);
  auto token = [&](int64_t lane) { return (first_query + std::min(lane, count - 1)) / a.group; };
  auto row = [&](int64_t lane) { return ((token(lane) * a.heads + h) * a.group + (first_query + lane) % a.group) * dim; };
  const int64_t first = a.before(h, a.query_positions[token(0)] - a.window + 1);
  const int64_t end = a.before(h, a.query_positions[token(PANEL)] + 1);
  Head<T> head(a, pool, h);

  static thread_local std::vector<float> own;
  float* panel = scratch(own, (dim + end - first) * PANEL + RUN * dim);  // the queries, later the outputs
  float *scores = panel + dim * PANEL, *staged = scores + (end - first) * PANEL;
  float position[PANEL], used[PANEL], scale = a.scale();
  for (int64_t lane = 0; lane < PANEL; lane++) {
    position[lane] = a.query_positions[token(lane)];
    used[lane] = lane < count;
    const float* query = a.queries + row(lane);
    for (int64_t d = 0; d < dim; d++) panel[d * PANEL + lane] = query[d] * scale;
  }

  for_tiles(first, end, [&](int64_t slot, auto height) {
    for (int r = 0; r < height; r++) head.key(slot + r, staged + r * dim);
    Tile<height> tile;
    tile.multiply(staged, dim, 1, panel, dim);
    for (int r = 0; r < height; r++)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        Floats age = load(position + v * LANES) - static_cast<float>(head.positions[slot + r]);
        Floats causal = age >= 0.0f ? a.capped(tile.sums[r][v]) : splat(MASKED);
        tile.sums[r][v] = age < static_cast<float>(a.window) ? causal : splat(MASKED);
      }
    tile.write_to(scores + (slot - first) * PANEL);
  });
  softmax_columns(scores, end - first, used);

  std::fill_n(panel, dim * PANEL, 0.0f);
  for (int64_t base = first; base < end; base += RUN) {
    int64_t run = std::min(RUN, end - base);
    for (int64_t i = 0; i < run; i++) {
      const T* value = head.value(base + i);
      int64_t d = 0;
      for (; d + LANES <= dim; d += LANES) store(staged + i * dim + d, load(value + d));
      for (; d < dim; d++) staged[i * dim + d] = widen(value[d]);
    }
    for_tiles(0, dim, [&](int64_t d, auto height) {
      Tile<height> tile;
      tile.read_from(panel + d * PANEL);
      tile.multiply(staged + d, 1, dim, scores + (base - first) * PANEL, run);
      tile.write_to(panel + d * PANEL);
    });
  }
  for (int64_t lane = 0; lane < count; lane++) {
    float* out = a.out + row(lane);
    for (int64_t d = 0; d < dim; d++) out[d] = panel[d * PANEL + lane];
  }
  if (!mass) return;
  std::fill_n(mass, a.length, 0.0f);
  for (int64_t slot = first; slot < end; slot++) {
    const float* got = scores + (slot - first) * PANEL;
    mass[slot] = a.peak ? highest(got) : dot(got, used, PANEL);
  }
}

template <class T> void prefill(const Attention& a, const T* pool) {
  const int64_t panels = (a.tokens * a.group + PANEL - 1) / PANEL, tasks = a.heads * panels;
  static thread_local std::vector<float> shared;
  float* masses = a.mass ? scratch(shared, tasks * a.length) : nullptr;
  parallel_for(tasks, [&](int64_t task) {
    prefill_panel(a, pool, task / panels, task % panels * PANEL, masses ? masses + task * a.length : nullptr);
  });
  for (int64_t task = 0; masses && task < tasks; task++) {
    float* mass = a.mass + task / panels * a.mass_stride;
    for (int64_t slot = 0; slot < a.length; slot++) mass[slot] = a.gather(mass[slot], masses[task * a.length + slot]);
  }
}

bool within(const int32_t* table, int64_t rows, int64_t stride, int64_t length, int64_t limit) {
  uint32_t highest = 0;  // a negative entry reads as a huge one
  for (int64_t row = 0; row < rows; row++)
    for (int64_t i = 0; i < length; i++) highest = std::max<uint32_t>(highest, table[row * stride + i]);
  return highest < limit;
}

}  // namespace

// Returns 0 and does nothing if a page is outside the pool, or a position is outside the RoPE table.
EXPORT int64_t evoke_attend(const float* queries, const int32_t* query_positions, int64_t tokens, int64_t heads,
                            int64_t group, int64_t dim, void* pool, int64_t pool_pages, int64_t dtype,
                            const int32_t* pages, int64_t page_stride, const int32_t* positions,
                            int64_t position_stride, int64_t length, const float* turns, int64_t turn_count,
                            int64_t window, double soft_cap, float* mass, int64_t mass_stride, int64_t peak,
                            float* out) {
  if (!within(pages, heads, page_stride, length, pool_pages) ||
      !within(positions, heads, position_stride, length, turn_count))
    return 0;
  Attention a{queries,     query_positions, tokens, heads, group,  dim, pages, positions,
              page_stride, position_stride, length, turns, window, out, mass,  mass_stride, peak != 0,
              static_cast<float>(soft_cap)};
  with_element(dtype, [&](auto* type) {
    if (tokens == 1) decode(a, static_cast<decltype(type)>(pool));
    else prefill(a, static_cast<decltype(type)>(pool));
  });
  return 1;
}
