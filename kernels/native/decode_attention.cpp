// Attention for one token (split-KV): each split of the keys gets its own softmax, and then the splits are merged.
//
// A key is rotated in registers, once for several of its head's queries. A task is one split of one head. The heads of
// a split follow each other, so that they find its rows of the RoPE table in the cache.
#include "attention.h"

namespace {

constexpr int64_t SPLIT = 128;  // keys
constexpr int QUERIES_AT_ONCE = TILE_ROWS == 8 ? 4 : 3;
constexpr int VALUE_VECTORS = 4;

// Up to SPLIT consecutive slots of one head. A page is a key, then its value. DIM is the head's width, or 0 for any.
template <class T, int DIM> struct Split {
  const T* pool;
  const int32_t *pages, *positions;
  int64_t any_dim, count;

  INLINE int64_t dim() const { return DIM ? DIM : any_dim; }
  INLINE const T* page(int64_t slot) const { return pool + 2 * dim() * pages[slot]; }

  // Asks for one half of a page: 2 * slot is its key, and the next is its value.
  INLINE void prefetch(uint64_t half) const {
    if (half >= 2 * static_cast<uint64_t>(count)) return;
    const char* from = reinterpret_cast<const char*>(page(half / 2) + half % 2 * dim());
    for (size_t line = 0; line < dim() * sizeof(T); line += 64) __builtin_prefetch(from + line);
  }
};

// The attention of one head's queries to one split. The weights are not yet divided by any sum.
struct Part {
  float* weights;        // [group][SPLIT]
  float* outs;           // [group][width]
  float *tops, *totals;  // [group]: the highest score, and the sum of the weights
};

// Writes the scores [ROWS][SPLIT] of some queries. Meanwhile it asks for the first half of the next task's pages.
template <int ROWS, class Slots>
NOINLINE void score(const Attention& a, const Slots split, const Slots next, const float* __restrict queries,
                    float* __restrict scores) {
  const int64_t dim = split.dim(), half = dim / 2;
  const float scale = a.scale(), *const turns = a.turns;
  Floats products[ROWS][LANES] = {};
  for (int64_t start = 0; start < split.count; start += LANES) {
    const int32_t keys = std::min<int64_t>(LANES, split.count - start);
    _Pragma("GCC unroll 1") for (int64_t lane = 0; lane < keys; lane++) {
      next.prefetch(start + lane);
      const auto* key = split.page(start + lane);
      const float* turn = turns + split.positions[start + lane] * dim;
      Floats sums[ROWS] = {};
      for_vectors(half, [&](int64_t d, int lanes) ALWAYS_INLINE {
        const Floats x = load(key + d, lanes), y = load(key + half + d, lanes);
        const Floats cos = load(turn + d, lanes), sin = load(turn + half + d, lanes);
        const Floats low = x * cos - y * sin, high = y * cos + x * sin;
        UNROLL for (int r = 0; r < ROWS; r++) {
          sums[r] += low * load(queries + r * dim + d, lanes);
          sums[r] += high * load(queries + r * dim + half + d, lanes);
        }
      });
      UNROLL for (int r = 0; r < ROWS; r++) products[r][lane] = sums[r];
    }
    _Pragma("GCC unroll 1") for (int r = 0; r < ROWS; r++) {
      const Floats found = a.capped(sum_each(products[r]) * scale);
      store(scores + r * SPLIT + start, lane_numbers() < keys ? found : splat(MASKED));
    }
  }
}

struct Softmax {
  float top, total;  // the highest score, and the sum of the weights
};

// Turns scores into weights, of which the highest is 1. It works on whole vectors, so MASKED must follow the scores.
NOINLINE Softmax softmax(float* scores, int64_t count) {
  Floats tops = splat(MASKED), totals{};
  for (int64_t i = 0; i < count; i += LANES) tops = maximum(tops, load(scores + i));
  tops = splat(highest(tops));
  for (int64_t i = 0; i < count; i += LANES) {
    const Floats weights = exponential(load(scores + i) - tops);
    store(scores + i, weights);
    totals += weights;
  }
  return {tops[0], sum(totals)};
}

// Sums COUNT vectors of the weighted values, from channel d on. The first channels ask for the rest of the next task.
template <int ROWS, int COUNT, class Slots>
INLINE void mix(const Slots split, const Slots next, const float* weights, int64_t d, int lanes, float* outs,
                int64_t width) {
  Floats sums[ROWS][COUNT] = {};
  for (int64_t slot = 0; slot < split.count; slot++) {
    if (d == 0) next.prefetch(SPLIT + slot);
    const auto* value = split.page(slot) + split.dim() + d;
    UNROLL for (int v = 0; v < COUNT; v++) {
      const Floats channels = load(value + v * LANES, lanes);
      UNROLL for (int r = 0; r < ROWS; r++) sums[r][v] += weights[r * SPLIT + slot] * channels;
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < COUNT; v++) store(outs + r * width + d + v * LANES, sums[r][v]);
}

template <class T, int DIM> class Decode {
 public:
  Decode(const Attention& a, const T* pool) : a(a), pool(pool), width(whole_vectors(a.dim)) {
    for (int64_t head = 0; head < a.heads; head++) {
      firsts.push_back(a.before(head, a.query_positions[0] - a.window + 1));
      ends.push_back(a.before(head, a.query_positions[0] + 1));
      splits = std::max(splits, (ends[head] - firsts[head] + SPLIT - 1) / SPLIT);
    }
    static thread_local std::vector<float> shared;
    part_floats = whole_vectors(a.group * (width + 2 + (a.mass ? SPLIT : 0)));
    parts = scratch(shared, splits * a.heads * part_floats);
  }

  void run() const {
    parallel_for(splits * a.heads, [this](int64_t task) { attend(task); });
    parallel_for(a.heads, [this](int64_t head) { merge(head); });
  }

 private:
  const Attention& a;
  const T* const pool;
  const int64_t width;
  std::vector<int64_t> firsts, ends;  // the slots of each head that the token sees
  int64_t splits = 0, part_floats;
  float* parts;

  // A split past its head's last slot is empty.
  Split<T, DIM> split_of(int64_t task) const {
    const int64_t head = task % a.heads, first = std::min(firsts[head] + task / a.heads * SPLIT, ends[head]);
    const Head<T> all(a, pool, head);
    return {all.pool, all.pages + first, all.positions + first, a.dim, std::min(SPLIT, ends[head] - first)};
  }

  // A part has room for its weights only if they are measured.
  Part part_of(int64_t task) const {
    float *outs = parts + task * part_floats, *weights = outs + a.group * width;
    float* tops = weights + (a.mass ? a.group * SPLIT : 0);
    return {weights, outs, tops, tops + a.group};
  }

  void attend(int64_t task) const {
    const Split<T, DIM> split = split_of(task), next = split_of(task + 1);
    const Part part = part_of(task);
    for_fewest_tiles<QUERIES_AT_ONCE>(0, a.group, [&](int64_t g, auto height) {
      constexpr int ROWS = height;
      alignas(64) float weights[ROWS * SPLIT];
      score<ROWS>(a, split, next, a.queries + (task % a.heads * a.group + g) * a.dim, weights);
      for (int r = 0; r < ROWS; r++) {
        const Softmax found = softmax(weights + r * SPLIT, split.count);
        part.tops[g + r] = found.top;
        part.totals[g + r] = found.total;
      }
      float* outs = part.outs + g * width;
      int64_t d = 0;
      for (; d + VALUE_VECTORS * LANES <= split.dim(); d += VALUE_VECTORS * LANES)
        mix<ROWS, VALUE_VECTORS>(split, next, weights, d, LANES, outs, width);
      for_vectors(split.dim() - d, [&](int64_t more, int lanes) ALWAYS_INLINE {
        mix<ROWS, 1>(split, next, weights, d + more, lanes, outs, width);
      });
      if (a.mass) memcpy(part.weights + g * SPLIT, weights, sizeof weights);
    });
  }

  void merge(int64_t head) const {
    static thread_local std::vector<float> own;
    float* shares = scratch(own, whole_vectors(splits));
    for (int64_t g = 0; g < a.group; g++) {
      const int64_t query = head * a.group + g;
      std::fill_n(shares, whole_vectors(splits), MASKED);
      for (int64_t split = 0; split < splits; split++) shares[split] = part_of(split * a.heads + head).tops[g];
      const float top = softmax(shares, splits).top;
      float total = a.sinks ? std::exp(a.sinks[query] - top) : 0.0f;
      for (int64_t split = 0; split < splits; split++) total += shares[split] * part_of(split * a.heads + head).totals[g];

      float* out = a.out + query * a.dim;
      std::fill_n(out, a.dim, 0.0f);
      for (int64_t split = 0; split < splits; split++) {
        const Part part = part_of(split * a.heads + head);
        const float share = shares[split] / total;
        for (int64_t d = 0; d < a.dim; d++) out[d] += share * part.outs[g * width + d];
        if (!a.mass) continue;
        const int64_t first = firsts[head] + split * SPLIT, count = std::min(SPLIT, ends[head] - first);
        float* mass = a.mass + head * a.mass_stride + first;
        for (int64_t i = 0; i < count; i++) mass[i] = a.gather(mass[i], share * part.weights[g * SPLIT + i]);
      }
    }
  }
};

}  // namespace

void attend_one_token(const Attention& a, const void* pool, int64_t dtype) {
  // The usual heads get their own code, whose loops are unrolled and whose queries stay in registers.
  if (dtype == BFLOAT16 && a.dim == 64) return Decode<BFloat16, 64>(a, static_cast<const BFloat16*>(pool)).run();
  if (dtype == BFLOAT16 && a.dim == 128) return Decode<BFloat16, 128>(a, static_cast<const BFloat16*>(pool)).run();
  with_element(dtype, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    Decode<T, 0>(a, static_cast<const T*>(pool)).run();
  });
}
