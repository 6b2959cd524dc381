// Attention for one token (split-KV): each split of the keys gets its own softmax, and then the splits are merged.
#include "attention.h"

namespace {

constexpr int64_t SPLIT = 128;  // keys

// One query's attention to one split of the keys. Its output, [dim], follows it in memory.
struct Part {
  float weights[SPLIT], top_score, total_weight, padding[14];
  float* out() { return reinterpret_cast<float*>(this + 1); }
};

// Scores keys [first, end) of the split that begins at `base`, LANES at a time. parts(g) is for the head's query g.
template <class T, class Parts>
INLINE void score_split(const Attention& a, const Head<T>& head, const float* queries, int64_t base, int64_t first,
                        int64_t end, Parts parts) {
  const int64_t width = (a.dim + LANES - 1) / LANES * LANES;
  static thread_local std::vector<float> own;
  float *keys = scratch(own, (LANES + a.group) * width), *padded = keys + LANES * width, scale = a.scale();
  if (width > a.dim) std::fill_n(keys, (LANES + a.group) * width, 0.0f);
  for (int64_t g = 0; g < a.group; g++) {
    std::copy_n(queries + g * a.dim, a.dim, padded + g * width);
    std::fill_n(parts(g).weights, SPLIT, MASKED);
  }
  for (int64_t start = first / LANES * LANES; first < end && start < end; start += LANES) {
    for (int i = 0; i < LANES; i++) head.key(std::clamp(start + i, first, end - 1), keys + i * width);
    Integers slots = lane_numbers() + static_cast<int32_t>(start);
    Integers is_seen = (slots >= static_cast<int32_t>(first)) & (slots < static_cast<int32_t>(end));
    for (int64_t g = 0; g < a.group; g++) {
      Floats products[LANES] = {};
      for (int64_t d = 0; d < width; d += LANES)
        _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++)
          products[i] += load(padded + g * width + d) * load(keys + i * width + d);
      store(parts(g).weights + start - base, is_seen ? a.capped(sum_each(products) * scale) : splat(MASKED));
    }
  }
}

INLINE void softmax_split(Part& part) {
  Floats top = splat(MASKED), total{};
  for (int64_t i = 0; i < SPLIT; i += LANES) top = maximum(top, load(part.weights + i));
  part.top_score = highest(top);
  for (int64_t i = 0; i < SPLIT; i += LANES) {
    Floats weight = exponential(load(part.weights + i) - part.top_score);
    store(part.weights + i, weight);
    total += weight;
  }
  part.total_weight = sum(total);
}

// Sums the weighted values. Three queries share each value that is loaded.
template <class T, class Parts>
INLINE void mix_split(const Attention& a, const Head<T>& head, int64_t base, int64_t first, int64_t end, Parts parts) {
  for_tiles<3>(0, a.group, [&](int64_t g, auto height) {
    constexpr int ROWS = height;
    int64_t d = 0;
    for (; d + 4 * LANES <= a.dim; d += 4 * LANES) {
      Floats sums[height][4] = {};
      for (int64_t slot = first; slot < end; slot++)
        UNROLL for (int v = 0; v < 4; v++) {
          Floats value = load(head.value(slot) + d + v * LANES);
          UNROLL for (int r = 0; r < ROWS; r++) sums[r][v] += parts(g + r).weights[slot - base] * value;
        }
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < 4; v++) store(parts(g + r).out() + d + v * LANES, sums[r][v]);
    }
    for (int r = 0; d < a.dim && r < height; r++) {
      Part& part = parts(g + r);
      std::fill(part.out() + d, part.out() + a.dim, 0.0f);
      for (int64_t slot = first; slot < end; slot++)
        for (int64_t i = d; i < a.dim; i++) part.out()[i] += part.weights[slot - base] * widen(head.value(slot)[i]);
    }
  });
}

template <class T> void decode(const Attention& a, const T* pool) {
  const int64_t dim = a.dim, splits = (a.length + SPLIT - 1) / SPLIT, stride = sizeof(Part) / sizeof(float) + dim;
  static thread_local std::vector<float> shared;
  float* space = scratch(shared, a.heads * a.group * splits * stride);
  auto part_of = [=](int64_t query, int64_t split) -> Part& {
    return *reinterpret_cast<Part*>(space + (query * splits + split) * stride);
  };

  parallel_for(a.heads * splits, [&](int64_t task) {
    const int64_t h = task / splits, base = task % splits * SPLIT;
    const int64_t first = std::max(base, a.before(h, a.query_positions[0] - a.window + 1));
    const int64_t end = std::min(base + SPLIT, a.before(h, a.query_positions[0] + 1));
    auto parts = [&, split = task % splits](int64_t g) -> Part& { return part_of(h * a.group + g, split); };
    Head<T> head(a, pool, h);
    score_split(a, head, a.queries + h * a.group * dim, base, first, end, parts);
    for (int64_t g = 0; g < a.group; g++) softmax_split(parts(g));
    mix_split(a, head, base, first, end, parts);
  });

  for (int64_t query = 0; query < a.heads * a.group; query++) {
    float top = MASKED, total = 0, *out = a.out + query * dim;
    for (int64_t split = 0; split < splits; split++) top = std::max(top, part_of(query, split).top_score);
    for (int64_t split = 0; split < splits; split++)
      total += std::exp(part_of(query, split).top_score - top) * part_of(query, split).total_weight;
    if (a.sinks) total += std::exp(a.sinks[query] - top);
    std::fill_n(out, dim, 0.0f);
    for (int64_t split = 0; split < splits; split++) {
      Part& part = part_of(query, split);
      float share = std::exp(part.top_score - top) / total;
      for (int64_t d = 0; d < dim; d++) out[d] += share * part.out()[d];
      if (!a.mass) continue;
      float* mass = a.mass + query / a.group * a.mass_stride + split * SPLIT;
      for (int64_t i = 0, end = std::min(SPLIT, a.length - split * SPLIT); i < end; i++)
        mass[i] = a.gather(mass[i], share * part.weights[i]);
    }
  }
}

}  // namespace

void attend_one_token(const Attention& a, const void* pool, int64_t dtype) {
  with_element(dtype, [&](auto* type) { decode(a, static_cast<const std::remove_pointer_t<decltype(type)>*>(pool)); });
}
