// Attention for several tokens. The keys are rotated once into a scratch copy, and PANEL queries at a time read it.
// Each query has its own SIMD lane, so the softmax never sums across lanes, and no query depends on another.
//
// PACKING is the count of numbers in each 32-bit word of an operand: 2 where the processor multiplies pairs of bfloat16.
#include "attention.h"

namespace {

template <class Real, class Bits> INLINE Real pair(Real low, Real high) {
  return bit_cast<Real>((bit_cast<Bits>(low) + 0x8000) >> 16 | ((bit_cast<Bits>(high) + 0x8000) & 0xffff0000));
}
template <int PACKING> INLINE float packed(float low, float high) { return PACKING == 1 ? low : pair<float, uint32_t>(low, high); }

// e^(x * scale). A weight that is rounded to bfloat16 needs only a short series.
template <int PACKING> INLINE Floats weight_of(Floats x, float scale) {
#if defined(__AVX512BF16__)
  if (PACKING == 2) {
    Floats power = x * (scale * 1.44269504f), whole = _mm512_roundscale_ps(power, _MM_FROUND_TO_NEAREST_INT), r = _mm512_reduce_ps(power, _MM_FROUND_TO_NEAREST_INT);
    return _mm512_scalef_ps((((r * 0.00961813f + 0.05550411f) * r + 0.24022651f) * r + 0.69314718f) * r + 1.0f, whole);
  }
#endif
  return exponential(x * scale);
}

// One KV head's scratch copy. A word pairs channels i and i + dim / 2 of a key, or one channel of two adjacent values.
struct Staged {
  float *keys, *values;  // [slots][dim / PACKING] and [slots / PACKING][dim]
};

template <int PACKING, class T> void stage(const Head<T>& head, int64_t first, int64_t end, Staged to) {
  const int64_t dim = head.dim, words = dim / PACKING;
  static thread_local std::vector<float> own;
  float* key = scratch(own, dim);
  for (int64_t slot = first; slot < end; slot++) {
    head.key(slot, key);
    for (int64_t i = 0; i < words; i++) to.keys[slot * words + i] = packed<PACKING>(key[i], key[dim - words + i]);
    if (slot % PACKING) continue;
    const T *value = head.value(slot), *next = head.value(std::min(slot + 1, end - 1));
    for (int64_t i = 0; i < dim; i++) to.values[slot * words + i] = packed<PACKING>(widen(value[i]), widen(next[i]));
  }
}

template <int PACKING> class Panel {
 public:
  Panel(const Attention& a, int64_t head, int64_t first_query)
      : a(a), head(head), first_query(first_query), count(std::min<int64_t>(PANEL, a.tokens * a.group - first_query)),
        first(a.before(head, a.query_positions[token(0)] - a.window + 1) / PACKING * PACKING),
        end(a.before(head, a.query_positions[token(PANEL)] + 1)) {
    static thread_local std::vector<float> own;
    lanes = scratch(own, (a.dim + end - first + 1) * PANEL);
    scores = lanes + a.dim * PANEL;
  }

  // `mass` is [length], or null.
  void attend(Staged staged, float* mass) {
    score(staged.keys);
    softmax();
    mix(staged.values);
    if (mass) weigh(mass);
  }

 private:
  const Attention& a;
  const int64_t head, first_query, count, first, end;
  float* lanes;   // [dim][PANEL]: the queries, and later the outputs
  float* scores;  // [end - first][PANEL]; later the packed weights, not yet divided by their sums
  Floats tops[VECTORS];
  float shares[PANEL];  // the reciprocal of each query's sum, and 0 for a spare lane

  int64_t token(int64_t lane) const { return (first_query + std::min(lane, count - 1)) / a.group; }
  int64_t row(int64_t lane) const { return ((token(lane) * a.heads + head) * a.group + (first_query + lane) % a.group) * a.dim; }

  void score(const float* keys) {
    const int64_t words = a.dim / PACKING;
    const int32_t* key_positions = a.positions + head * a.position_stride;
    float positions[PANEL];
    for (int64_t lane = 0; lane < PANEL; lane++) {
      positions[lane] = a.query_positions[token(lane)];
      const float* query = a.queries + row(lane);
      for (int64_t i = 0; i < words; i++) lanes[i * PANEL + lane] = packed<PACKING>(query[i], query[a.dim - words + i]);
    }
    Floats top[VECTORS] = {splat(MASKED), splat(MASKED), splat(MASKED)};
    for_tiles(first, end, [&](int64_t slot, auto height) {
      constexpr int ROWS = height;
      float* const to = scores + (slot - first) * PANEL;
      Tile<ROWS> tile;
      tile.template multiply<PACKING>(keys + slot * words, words, 1, lanes, words);
      tile.write_to(to);
      bool all_seen = key_positions[slot + ROWS - 1] <= positions[0] && positions[PANEL - 1] - key_positions[slot] < a.window;
      if (a.soft_cap || !all_seen) mask(to, key_positions + slot, ROWS, positions);
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) top[v] = maximum(top[v], load(to + r * PANEL + v * LANES));
    });
    std::copy_n(top, VECTORS, tops);
    std::fill_n(scores + (end - first) * PANEL, PANEL, MASKED);  // completes the last pair
  }

  // Applies the soft cap and the mask to some rows of scores, which stay unscaled.
  void mask(float* rows, const int32_t* key_positions, int count, const float* positions) const {
    for (int r = 0; r < count; r++)
      for (int lane = 0; lane < PANEL; lane += LANES) {
        Floats age = load(positions + lane) - static_cast<float>(key_positions[r]), score = load(rows + r * PANEL + lane);
        if (a.soft_cap) score = a.capped(score * a.scale()) / a.scale();
        score = age >= 0.0f ? score : splat(MASKED);
        store(rows + r * PANEL + lane, age < static_cast<float>(a.window) ? score : splat(MASKED));
      }
  }

  void softmax() {
    const Floats top[VECTORS] = {tops[0], tops[1], tops[2]};
    const float scale = a.scale();
    Floats totals[VECTORS] = {};
    for (float *from = scores, *to = scores, *last = scores + (end - first) * PANEL; from < last; from += PACKING * PANEL, to += PANEL)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        Floats weights[PACKING];
        for (int i = 0; i < PACKING; i++)
          totals[v] += weights[i] = weight_of<PACKING>(load(from + i * PANEL + v * LANES) - top[v], scale);
        store(to + v * LANES, PACKING == 1 ? weights[0] : pair<Floats, Words>(weights[0], weights[PACKING - 1]));
      }
    for (int64_t lane = 0; a.sinks && lane < count; lane++) {
      const float sink = a.sinks[head * a.group + (first_query + lane) % a.group];
      totals[lane / LANES][lane % LANES] += std::exp(sink - tops[lane / LANES][lane % LANES] * scale);
    }
    for (int v = 0; v < VECTORS; v++) store(shares + v * LANES, 1.0f / totals[v]);
    std::fill(shares + count, shares + PANEL, 0.0f);
  }

  void mix(const float* values) {
    constexpr int64_t RUN = 64;  // rows of weights, few enough to stay in the first-level cache
    const int64_t dim = a.dim, rows = (end - first + PACKING - 1) / PACKING;
    std::fill_n(lanes, dim * PANEL, 0.0f);
    for (int64_t at = 0; at < rows; at += RUN)
      for_tiles(0, dim, [&](int64_t d, auto height) {
        Tile<height> tile;
        tile.read_from(lanes + d * PANEL);
        tile.template multiply<PACKING>(values + (first / PACKING + at) * dim + d, 1, dim, scores + at * PANEL, std::min(RUN, rows - at));
        tile.write_to(lanes + d * PANEL);
      });
    for (int64_t lane = 0; lane < count; lane++) {
      float* out = a.out + row(lane);
      for (int64_t d = 0; d < dim; d++) out[d] = lanes[d * PANEL + lane] * shares[lane];
    }
  }

  void weigh(float* mass) const {
    std::fill_n(mass, a.length, 0.0f);
    for (int64_t at = 0; at < end - first; at++) {
      Floats gathered{};
      UNROLL for (int v = 0; v < VECTORS; v++) {
        Words word = read<Words>(scores + at / PACKING * PANEL + v * LANES);
        Floats weight = (Floats)(PACKING == 1 ? word : at % 2 ? word & 0xffff0000 : word << 16) * load(shares + v * LANES);
        gathered = a.peak ? maximum(gathered, weight) : gathered + weight;
      }
      mass[first + at] = a.peak ? highest(gathered) : sum(gathered);
    }
  }
};

template <int PACKING> void prefill(const Attention& a, const void* pool, int64_t dtype) {
  constexpr int64_t RUN = 128;
  const int64_t runs = (a.length + RUN - 1) / RUN, words = runs * RUN * a.dim / PACKING;
  const int64_t panels = (a.tokens * a.group + PANEL - 1) / PANEL, tasks = a.heads * panels;
  static thread_local std::vector<float> shared;
  float *copies = scratch(shared, 2 * a.heads * words + (a.mass ? tasks * a.length : 0)), *masses = copies + 2 * a.heads * words;
  auto staged = [=](int64_t head) { return Staged{copies + 2 * head * words, copies + (2 * head + 1) * words}; };

  parallel_for(a.heads * runs, [&](int64_t task) {
    const int64_t h = task / runs, first = task % runs * RUN, end = std::min(first + RUN, a.length);
    if (end < a.before(h, a.query_positions[0] - a.window + 1)) return;
    with_element(dtype, [&](auto* type) {
      using T = std::remove_pointer_t<decltype(type)>;
      stage<PACKING>(Head<T>(a, static_cast<const T*>(pool), h), first, end, staged(h));
    });
  });
  parallel_for(tasks, [&](int64_t task) {
    Panel<PACKING> panel(a, task / panels, task % panels * PANEL);
    panel.attend(staged(task / panels), a.mass ? masses + task * a.length : nullptr);
  });
  for (int64_t task = 0; a.mass && task < tasks; task++) {
    float* mass = a.mass + task / panels * a.mass_stride;
    for (int64_t slot = 0; slot < a.length; slot++) mass[slot] = a.gather(mass[slot], masses[task * a.length + slot]);
  }
}

}  // namespace

void attend_many_tokens(const Attention& a, const void* pool, int64_t dtype) {
#if defined(__AVX512BF16__)
  if (dtype == BFLOAT16) return prefill<2>(a, pool, dtype);
#endif
  prefill<1>(a, pool, dtype);
}
