// Attention for several tokens. The keys are rotated once into a scratch copy, and PANEL queries at a time read it.
// Each query has its own SIMD lane, so the softmax never sums across lanes, and no query depends on another.
//
// PACKING is the count of numbers in each 32-bit word of an operand: 2 where the processor multiplies pairs of bfloat16.
#include "attention.h"

namespace {

constexpr int64_t RUN = 128;   // keys
constexpr int64_t AHEAD = 16;  // slots that are prefetched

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

template <int PACKING, class T>
void stage(const Attention& a, const Head<T> head, int64_t first, int64_t end, Staged to) {
  const int64_t dim = head.dim, half = dim / 2, words = dim / PACKING, last = a.length - 1;
  const float* const turns = a.turns;
  for (int64_t slot = first; slot < end; slot++) {
    const char* ahead = reinterpret_cast<const char*>(head.page(std::min(slot + AHEAD, last)));
    for (size_t line = 0; line < 2 * dim * sizeof(T); line += 64) __builtin_prefetch(ahead + line);
    const T* key = head.page(slot);
    const float* turn = turns + head.positions[slot] * dim;
    float* staged = to.keys + slot * words;
    for_vectors(half, [&](int64_t d, int lanes) ALWAYS_INLINE {
      const Rotated turned = rotated(key + d, turn + d, half, lanes);
      if (PACKING == 2) return store(staged + d, pair<Floats, Words>(turned.low, turned.high), lanes);
      store(staged + d, turned.low, lanes);
      store(staged + half + d, turned.high, lanes);
    });
    if (slot % PACKING) continue;
    const T *value = key + dim, *next = head.page(std::min(slot + 1, end - 1)) + dim;
    staged = to.values + slot * words;
    for_vectors(dim, [&](int64_t d, int lanes) ALWAYS_INLINE {
      const Floats own = load(value + d, lanes);
      store(staged + d, PACKING == 2 ? pair<Floats, Words>(own, load(next + d, lanes)) : own, lanes);
    });
  }
}

// PANEL queries' attention, a run of keys at a time, so that the scores stay in the first-level cache. Each run rescales
// the sums to the highest score so far. Runs begin at multiples of RUN, so a query's result does not depend on its panel.
template <int PACKING> class Panel {
 public:
  Panel(const Attention& a, int64_t head, int64_t first_query)
      : a(a), head(head), first_query(first_query), count(std::min<int64_t>(PANEL, a.tokens * a.group - first_query)),
        first(a.before(head, a.query_positions[token(0)] - a.window + 1) / RUN * RUN),
        end(a.before(head, a.query_positions[token(PANEL)] + 1)) {
    static thread_local std::vector<float> own;
    const int64_t kept_runs = a.mass ? (end - first + RUN - 1) / RUN : 0;
    queries = scratch(own, (2 * a.dim + RUN) * PANEL + kept_runs * KEPT_FLOATS);
    outs = queries + a.dim * PANEL;
    scores = outs + a.dim * PANEL;
    kept = scores + RUN * PANEL;
  }

  // `mass` is [length], or null.
  void attend(Staged staged, float* mass) {
    begin();
    for (int64_t start = first; start < end; start += RUN) {
      const int64_t keys = std::min(RUN, end - start);
      float* weights = mass ? kept_run(start) + PANEL : scores;
      score(staged.keys, start, keys);
      softmax(keys, weights);
      mix(staged.values + start / PACKING * a.dim, (keys + PACKING - 1) / PACKING, weights);
      if (mass) memcpy(kept_run(start), tops, sizeof tops);
    }
    finish();
    if (mass) weigh(mass);
  }

 private:
  static constexpr int64_t KEPT_FLOATS = (1 + RUN / PACKING) * PANEL;
  const Attention& a;
  const int64_t head, first_query, count, first, end;
  float *queries, *outs;  // [dim / PACKING][PANEL] and [dim][PANEL]
  float* scores;          // [RUN][PANEL]
  float* kept;            // to measure mass: for each run, the highest scores until then, and its packed weights
  float positions[PANEL];
  Floats tops[VECTORS], totals[VECTORS];
  Floats fades[VECTORS];  // what the latest run multiplies the earlier sums by
  float shares[PANEL];    // the reciprocal of each query's sum, and 0 for a spare lane

  int64_t token(int64_t lane) const { return (first_query + std::min(lane, count - 1)) / a.group; }
  int64_t row(int64_t lane) const { return ((token(lane) * a.heads + head) * a.group + (first_query + lane) % a.group) * a.dim; }
  float* kept_run(int64_t start) const { return kept + (start - first) / RUN * KEPT_FLOATS; }

  void begin() {
    const int64_t words = a.dim / PACKING;
    for (int64_t lane = 0; lane < PANEL; lane++) {
      positions[lane] = a.query_positions[token(lane)];
      const float* query = a.queries + row(lane);
      for (int64_t i = 0; i < words; i++) queries[i * PANEL + lane] = packed<PACKING>(query[i], query[a.dim - words + i]);
    }
    std::fill_n(outs, a.dim * PANEL, 0.0f);
    std::fill_n(tops, VECTORS, splat(MASKED));
    std::fill_n(totals, VECTORS, Floats{});
  }

  NOINLINE void score(const float* all_keys, int64_t start, int64_t keys) {
    const int64_t words = a.dim / PACKING;
    for_tiles(0, keys, [&](int64_t key, auto height) {
      Tile<height> tile;
      tile.template multiply<PACKING>(all_keys + (start + key) * words, words, 1, queries, words);
      tile.write_to(scores + key * PANEL);
    });
    const int32_t* key_positions = a.positions + head * a.position_stride + start;
    const bool all_seen = key_positions[keys - 1] <= positions[0] && positions[PANEL - 1] - key_positions[0] < a.window;
    if (a.soft_cap || !all_seen) mask(scores, key_positions, keys, positions);
    if (keys % PACKING) std::fill_n(scores + keys * PANEL, PANEL, MASKED);  // completes the last pair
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

  // Writes the packed weights, not yet divided by their sums. They may replace the scores.
  NOINLINE void softmax(int64_t keys, float* to) {
    const float scale = a.scale(), *const last = scores + keys * PANEL;
    Floats top[VECTORS], total[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) top[v] = tops[v];
    for (const float* from = scores; from < last; from += PANEL)
      UNROLL for (int v = 0; v < VECTORS; v++) top[v] = maximum(top[v], load(from + v * LANES));
    UNROLL for (int v = 0; v < VECTORS; v++) {
      fades[v] = weight_of<PACKING>(tops[v] - top[v], scale);
      tops[v] = top[v];
      total[v] = totals[v] * fades[v];
    }
    for (const float* from = scores; from < last; from += PACKING * PANEL, to += PANEL)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        Floats weights[PACKING];
        for (int i = 0; i < PACKING; i++)
          total[v] += weights[i] = weight_of<PACKING>(load(from + i * PANEL + v * LANES) - top[v], scale);
        store(to + v * LANES, PACKING == 1 ? weights[0] : pair<Floats, Words>(weights[0], weights[PACKING - 1]));
      }
    UNROLL for (int v = 0; v < VECTORS; v++) totals[v] = total[v];
  }

  NOINLINE void mix(const float* values, int64_t rows, const float* weights) {
    const int64_t dim = a.dim;
    for_tiles(0, dim, [&](int64_t d, auto height) {
      constexpr int ROWS = height;
      float* const to = outs + d * PANEL;
      Tile<ROWS> tile;
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) tile.sums[r][v] = load(to + r * PANEL + v * LANES) * fades[v];
      tile.template multiply<PACKING>(values + d, 1, dim, weights, rows);
      tile.write_to(to);
    });
  }

  void finish() {
    for (int64_t lane = 0; a.sinks && lane < count; lane++) {
      const float sink = a.sinks[head * a.group + (first_query + lane) % a.group];
      totals[lane / LANES][lane % LANES] += std::exp(sink - tops[lane / LANES][lane % LANES] * a.scale());
    }
    for (int v = 0; v < VECTORS; v++) store(shares + v * LANES, 1.0f / totals[v]);
    std::fill(shares + count, shares + PANEL, 0.0f);
    for (int64_t lane = 0; lane < count; lane++) {
      float* out = a.out + row(lane);
      for (int64_t d = 0; d < a.dim; d++) out[d] = outs[d * PANEL + lane] * shares[lane];
    }
  }

  void weigh(float* mass) const {
    std::fill_n(mass, a.length, 0.0f);
    for (int64_t start = first; start < end; start += RUN) {
      const float *run_tops = kept_run(start), *weights = run_tops + PANEL;
      Floats factors[VECTORS];
      for (int v = 0; v < VECTORS; v++)
        factors[v] = weight_of<PACKING>(load(run_tops + v * LANES) - tops[v], a.scale()) * load(shares + v * LANES);
      for (int64_t at = 0; at < std::min(RUN, end - start); at++) {
        Floats gathered{};
        UNROLL for (int v = 0; v < VECTORS; v++) {
          Words word = read<Words>(weights + at / PACKING * PANEL + v * LANES);
          Floats weight = (Floats)(PACKING == 1 ? word : at % 2 ? word & 0xffff0000 : word << 16) * factors[v];
          gathered = a.peak ? maximum(gathered, weight) : gathered + weight;
        }
        mass[start + at] = a.peak ? highest(gathered) : sum(gathered);
      }
    }
  }
};

template <int PACKING> void prefill(const Attention& a, const void* pool, int64_t dtype) {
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
      stage<PACKING>(a, Head<T>(a, static_cast<const T*>(pool), h), first, end, staged(h));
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
