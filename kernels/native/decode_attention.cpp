// Attention for one token (split-KV): each split of the keys gets its own softmax, and then the splits are merged.
//
// A key is rotated in registers, once for several of its head's queries. A task is one split of one head of one
// sequence. The tasks for the same slots of all sequences follow each other, so the cache has their rows of the RoPE
// table, and a prefix that they share is read from memory once.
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
  Floats products[ROWS][LANES];
  if (split.count < LANES) memset(products, 0, sizeof products);  // spare lanes are summed too
  for (int64_t start = 0; start < split.count; start += LANES) {
    const int32_t keys = std::min<int64_t>(LANES, split.count - start);
    _Pragma("GCC unroll 1") for (int64_t lane = 0; lane < keys; lane++) {
      next.prefetch(start + lane);
      const auto* key = split.page(start + lane);
      const float* turn = turns + split.positions[start + lane] * dim;
      Floats sums[ROWS] = {};
      for_vectors(half, [&](int64_t d, int lanes) ALWAYS_INLINE {
        const Rotated turned = rotated(key + d, turn + d, half, lanes);
        UNROLL for (int r = 0; r < ROWS; r++) {
          sums[r] += turned.low * load(queries + r * dim + d, lanes);
          sums[r] += turned.high * load(queries + r * dim + half + d, lanes);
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

// One KV head of one sequence, with the slots that its token sees and the room for its splits' results.
struct Reader {
  const Attention& a;
  int64_t head, first, end;
  int64_t offset;  // of its first part, in floats

  int64_t splits() const { return (end - first + SPLIT - 1) / SPLIT; }
  int64_t width() const { return whole_vectors(a.dim); }
  // A part has room for its weights only if they are measured.
  int64_t weight_floats() const { return a.mass ? a.group * SPLIT : 0; }
  int64_t part_floats() const { return whole_vectors(a.group * (width() + 2) + weight_floats()); }
};

struct Task {
  const Reader* reader;
  int64_t split;
};

template <class T, int DIM> class Decode {
 public:
  Decode(const std::vector<Attention>& sequences, const T* pool) : pool(pool) {
    int64_t floats = 0, most_splits = 0;
    for (int64_t head = 0; head < sequences[0].heads; head++)
      for (const Attention& a : sequences) {
        const int64_t position = a.query_positions[0];
        const Reader reader{a, head, a.before(head, position - a.window + 1), a.before(head, position + 1), floats};
        readers.push_back(reader);
        floats += reader.splits() * reader.part_floats();
        most_splits = std::max(most_splits, reader.splits());
      }
    for (int64_t split = 0; split < most_splits; split++)
      for (const Reader& reader : readers)
        if (split < reader.splits()) tasks.push_back({&reader, split});
    static thread_local std::vector<float> shared;
    parts = scratch(shared, floats);
  }

  void run() const {
    parallel_for(tasks.size(), [this](size_t at) { attend(tasks[at], tasks[std::min(at + 1, tasks.size() - 1)]); });
    parallel_for(readers.size(), [this](size_t at) { merge(readers[at]); });
  }

 private:
  const T* const pool;
  std::vector<Reader> readers;
  std::vector<Task> tasks;
  float* parts;

  Split<T, DIM> split_of(Task task) const {
    const Reader& reader = *task.reader;
    const int64_t first = reader.first + task.split * SPLIT;
    const Head<T> all(reader.a, pool, reader.head);
    return {all.pool, all.pages + first, all.positions + first, all.dim, std::min(SPLIT, reader.end - first)};
  }

  Part part_of(const Reader& reader, int64_t split) const {
    float* outs = parts + reader.offset + split * reader.part_floats();
    float* weights = outs + reader.a.group * reader.width();
    float* tops = weights + reader.weight_floats();
    return {weights, outs, tops, tops + reader.a.group};
  }

  void attend(Task task, Task next_task) const {
    const Attention& a = task.reader->a;
    const int64_t width = task.reader->width();
    const Split<T, DIM> split = split_of(task), next = split_of(next_task);
    const Part part = part_of(*task.reader, task.split);
    for_fewest_tiles<QUERIES_AT_ONCE>(0, a.group, [&](int64_t g, auto height) {
      constexpr int ROWS = height;
      alignas(64) float unmeasured[ROWS * SPLIT];
      float* weights = a.mass ? part.weights + g * SPLIT : unmeasured;
      score<ROWS>(a, split, next, a.queries + (task.reader->head * a.group + g) * a.dim, weights);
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
    });
  }

  void merge(const Reader& reader) const {
    const Attention a = reader.a;  // a copy, which no store can change, so that the loops are vectorized
    const int64_t splits = reader.splits(), dim = DIM ? DIM : a.dim;
    static thread_local std::vector<float> own;
    float* shares = scratch(own, whole_vectors(splits));
    for (int64_t g = 0; g < a.group; g++) {
      const int64_t query = reader.head * a.group + g;
      std::fill_n(shares, whole_vectors(splits), MASKED);
      for (int64_t split = 0; split < splits; split++) shares[split] = part_of(reader, split).tops[g];
      const float top = softmax(shares, splits).top;
      float total = a.sinks ? std::exp(a.sinks[query] - top) : 0.0f;
      for (int64_t split = 0; split < splits; split++) total += shares[split] * part_of(reader, split).totals[g];

      float* out = a.out + query * dim;
      std::fill_n(out, dim, 0.0f);
      for (int64_t split = 0; split < splits; split++) {
        const Part part = part_of(reader, split);
        const float share = shares[split] / total;
        for (int64_t d = 0; d < dim; d++) out[d] += share * part.outs[g * reader.width() + d];
        if (!a.mass) continue;
        const int64_t first = reader.first + split * SPLIT, count = std::min(SPLIT, reader.end - first);
        float* mass = a.mass + reader.head * a.mass_stride + first;
        for (int64_t i = 0; i < count; i++) mass[i] = a.gather(mass[i], share * part.weights[g * SPLIT + i]);
      }
    }
  }
};

}  // namespace

void attend_one_token_each(const std::vector<Attention>& sequences, const void* pool, int64_t dtype) {
  // The usual heads get their own code, whose loops are unrolled and whose queries stay in registers.
  const int64_t dim = sequences[0].dim;
  if (dtype == BFLOAT16 && dim == 64) return Decode<BFloat16, 64>(sequences, static_cast<const BFloat16*>(pool)).run();
  if (dtype == BFLOAT16 && dim == 128) return Decode<BFloat16, 128>(sequences, static_cast<const BFloat16*>(pool)).run();
  with_element(dtype, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    Decode<T, 0>(sequences, static_cast<const T*>(pool)).run();
  });
}
