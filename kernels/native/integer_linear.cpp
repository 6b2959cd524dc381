// Multiplies by quantized weights in integer arithmetic. Each group of a row of x is first rounded to 8 bits.
#include "product.h"

#if defined(__AVX2__)
namespace {

struct RoundedGroup {
  int8_t codes[GROUP];
  float scale;
  int32_t start;  // what a sum begins with
};

// `weights` and `x` have four signed bytes in each lane. Adds their dot product to the lane.
#if defined(__AVX512VNNI__)
constexpr int WEIGHT_OFFSET = 128;  // the instruction takes unsigned weights, and `start` undoes this
constexpr int VECTORS_AT_ONCE = VECTORS;
INLINE Integers add_dots(Integers sums, Words weights, Words x) {
  return (Integers)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)(weights ^ 0x80808080), (__m512i)x);
}
#else
constexpr int WEIGHT_OFFSET = 0;  // 16-bit sums would overflow, so the weights' signs move to x instead
constexpr int VECTORS_AT_ONCE = 1;
INLINE Integers add_dots(Integers sums, Words weights, Words x) {
#if defined(__AVX512F__)
  __m512i w = (__m512i)weights, turned = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask(w), __m512i{}, (__m512i)x);
  return sums + (Integers)_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(w), turned), _mm512_set1_epi16(1));
#else
  __m256i w = (__m256i)weights, turned = _mm256_sign_epi8((__m256i)x, w);
  return sums + (Integers)_mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_abs_epi8(w), turned), _mm256_set1_epi16(1));
#endif
}
#endif

// A word of 4-bit weights gives its even codes, then its odd ones, each times 16. `round_group` orders x to match.
template <int BITS> INLINE Words four_weights(const Group<BITS>& group, int quad, int v) {
  Words word = read<Words>(group.words[quad * BITS / 8] + v * LANES);
  return BITS == 8 ? word : (quad % 2 ? word : word << 4) & 0xf0f0f0f0;
}

template <int BITS> INLINE void round_group(const float* x, RoundedGroup& to) {
  Floats tops{};
  for (int i = 0; i < GROUP; i += LANES) tops = maximum(tops, (Floats)((Words)load(x + i) & 0x7fffffff));
  const float top = std::max(highest(tops), 1e-30f), rounder = 0x1.8p23f;
  int32_t codes[GROUP], total = 0;
  for (int i = 0; i < GROUP; i++) total += codes[i] = bit_cast<int32_t>(x[i] * (127 / top) + rounder) - bit_cast<int32_t>(rounder);
  for (int i = 0; i < GROUP; i++) to.codes[i] = codes[BITS == 8 ? i : i / 8 * 8 + i % 4 * 2 + i / 4 % 2];
  to.scale = top / (BITS == 8 ? 127 : 127 * 16);
  to.start = -WEIGHT_OFFSET * total;
}

// Adds one group's products to sums[ROWS][PANEL]. The rows of x are `stride` groups apart.
template <int ROWS, int BITS>
INLINE void add_group(float* sums, const RoundedGroup* x, int64_t stride, const Group<BITS>& group) {
  UNROLL for (int first = 0; first < VECTORS; first += VECTORS_AT_ONCE) {
    Integers dots[ROWS][VECTORS_AT_ONCE];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < VECTORS_AT_ONCE; v++) dots[r][v] = x[r * stride].start + Integers{};
    _Pragma("GCC unroll 1") for (int quad = 0; quad < GROUP / 4; quad++) {
      if (!first) prefetch_row(group.words[quad * BITS / 8]);
      Words weights[VECTORS_AT_ONCE];
      UNROLL for (int v = 0; v < VECTORS_AT_ONCE; v++) weights[v] = four_weights(group, quad, first + v);
      UNROLL for (int r = 0; r < ROWS; r++) {
        Words four = read<uint32_t>(x[r * stride].codes + 4 * quad) + Words{};
        UNROLL for (int v = 0; v < VECTORS_AT_ONCE; v++) dots[r][v] = add_dots(dots[r][v], weights[v], four);
      }
    }
    UNROLL for (int v = 0; v < VECTORS_AT_ONCE; v++) {
      Floats scales = load(group.scales + (first + v) * LANES);
      UNROLL for (int r = 0; r < ROWS; r++) {
        float* to = sums + r * PANEL + (first + v) * LANES;
        store(to, load(to) + __builtin_convertvector(dots[r][v], Floats) * (scales * x[r * stride].scale));
      }
    }
  }
}

template <int BITS> void multiply(const Product& p, const float* x, const Group<BITS>* weights) {
  constexpr int64_t TASK_ROWS = 16;
  const int64_t groups = p.depth / GROUP;
  static thread_local std::vector<RoundedGroup> buffer;
  RoundedGroup* rounded = scratch(buffer, p.rows * groups);
  parallel_for((p.rows + TASK_ROWS - 1) / TASK_ROWS, [&](int64_t task) {
    for (int64_t at = task * TASK_ROWS * groups; at < std::min(p.rows, (task + 1) * TASK_ROWS) * groups; at++)
      round_group<BITS>(x + at * GROUP, rounded[at]);
  });
  p.for_panels([&](int64_t column, int64_t first, int64_t end) NOINLINE {
    const Group<BITS>* panel = weights + column / PANEL * groups;
    for_fewest_tiles<8>(first, end, [&](int64_t row, auto height) {
      alignas(64) float sums[height * PANEL] = {};
      for (int64_t g = 0; g < groups; g++) add_group<height>(sums, rounded + row * groups + g, groups, panel[g]);
      p.finish(sums, row, height, column);
    });
  });
}

}  // namespace

void multiply_integers(const Product& product, const float* x, const void* weights, int64_t dtype) {
  if (dtype == INT8) multiply(product, x, static_cast<const Group<8>*>(weights));
  else multiply(product, x, static_cast<const Group<4>*>(weights));
}
#endif
