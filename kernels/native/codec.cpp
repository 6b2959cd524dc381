// Converts between pages in the pool and their stored format, which docs/formats.md describes.
// These run only on the calling thread, so that they can overlap with a forward pass.
#include <algorithm>

#include "simd.h"
#include "threads.h"

namespace {

constexpr int32_t LEAST_STEP = (127 - 20) * 8;  // as in packing.py

// A step (scale) is a float with three mantissa bits. It is rounded up so that the highest value still has a code.
INLINE uint8_t step_code(float range, float levels) {
  int32_t rounded = ((bit_cast<uint32_t>(range / levels) & 0x7fffffff) + 0xfffff) >> 20;
  return std::clamp(rounded - LEAST_STEP, 0, 255);
}
INLINE float step_of(uint8_t code) { return bit_cast<float>((code + LEAST_STEP) << 20); }

INLINE uint8_t quantise(float value, float low, float step, float levels) {
  float code = (value - low) / step + 0.5f;
  return static_cast<int32_t>(code < levels ? code : levels);
}

// One KV head's part of a payload. Its minimums (lows) and steps come per key channel first, then per value token.
template <class T> struct Row {
  uint8_t *lows, *steps, *codes;

  Row(uint8_t* payload, int64_t row, int64_t rows, int64_t tokens, int64_t dim, int64_t bits) {
    int64_t groups = dim + tokens;
    lows = payload + row * groups * sizeof(T);
    steps = payload + rows * groups * sizeof(T) + row * groups;
    codes = payload + rows * groups * (sizeof(T) + 1) + row * tokens * dim * bits / 4;
  }
  INLINE float low(int64_t group) const { return widen(read<T>(lows + group * sizeof(T))); }
  INLINE void set_range(int64_t group, float low, float high, float levels) {
    T stored;
    narrow(low, &stored);
    memcpy(lows + group * sizeof(T), &stored, sizeof(T));
    steps[group] = step_code(high - low, levels);
  }
};

template <class T>
void pack_row(const T* pool, const int32_t* pages, int64_t tokens, int64_t dim, int64_t bits, Row<T> row) {
  static thread_local std::vector<float> buffer;
  float *__restrict low = scratch(buffer, (2 + 2 * tokens) * dim), *__restrict high = low + dim, *wide = high + dim;
  const float levels = (1 << bits) - 1;
  std::fill_n(low, dim, 3e38f);
  std::fill_n(high, dim, -3e38f);
  for (int64_t t = 0; t < tokens; t++) {
    const T* page = pool + pages[t] * 2 * dim;
    float *__restrict key = wide + t * 2 * dim, *value = key + dim;
    for (int64_t d = 0; d < 2 * dim; d++) key[d] = widen(page[d]);
    for (int64_t d = 0; d < dim; d++) low[d] = std::min(low[d], key[d]), high[d] = std::max(high[d], key[d]);
    Floats lows = splat(value[0]), highs = lows;
    int64_t d = 0;
    for (; d + LANES <= dim; d += LANES) lows = -maximum(-lows, -load(value + d)), highs = maximum(highs, load(value + d));
    float least = lows[0], most = highs[0];
    for (int lane = 1; lane < LANES; lane++) least = std::min(least, lows[lane]), most = std::max(most, highs[lane]);
    for (; d < dim; d++) least = std::min(least, value[d]), most = std::max(most, value[d]);
    row.set_range(dim + t, least, most, levels);
  }
  float* step = high;
  for (int64_t d = 0; d < dim; d++) row.set_range(d, low[d], high[d], levels), step[d] = step_of(row.steps[d]);
  for (int64_t t = 0; t < tokens; t++) {
    const float *key = wide + t * 2 * dim, *value = key + dim, least = row.low(dim + t), by = step_of(row.steps[dim + t]);
    uint8_t* __restrict codes = row.codes + t * dim * bits / 4;
    for (int64_t d = 0; d < dim; d++) codes[d] = quantise(key[d], low[d], step[d], levels);
    if (bits == 8) for (int64_t d = 0; d < dim; d++) codes[dim + d] = quantise(value[d], least, by, levels);
    else for (int64_t d = 0; d < dim; d++) codes[d] |= quantise(value[d], least, by, levels) << 4;
  }
}

template <class T>
void unpack_row(T* pool, const int32_t* pages, int64_t tokens, int64_t dim, int64_t bits, Row<T> row) {
  static thread_local std::vector<float> buffer;
  float *low = scratch(buffer, 2 * dim), *step = low + dim;
  for (int64_t d = 0; d < dim; d++) low[d] = row.low(d), step[d] = step_of(row.steps[d]);
  const int mask = (1 << bits) - 1, shift = bits % 8;
  for (int64_t t = 0; t < tokens; t++) {
    const uint8_t *keys = row.codes + t * dim * bits / 4, *values = bits == 8 ? keys + dim : keys;
    const float least = row.low(dim + t), by = step_of(row.steps[dim + t]);
    T* __restrict page = pool + pages[t] * 2 * dim;
    for (int64_t d = 0; d < dim; d++) narrow(low[d] + (keys[d] & mask) * step[d], page + d);
    for (int64_t d = 0; d < dim; d++) narrow(least + (values[d] >> shift) * by, page + dim + d);
  }
}

}  // namespace

// Packs the pages in table[rows][tokens] into the payload or, with `unpacking`, fills those pages from the payload.
// With bits == 0 they are copied exactly. Returns 0 and does nothing if a page is outside the pool.
EXPORT int64_t evoke_convert(void* pool, int64_t pool_pages, int64_t dtype, const int32_t* table, int64_t rows,
                             int64_t tokens, int64_t dim, int64_t bits, uint8_t* payload, int64_t unpacking) {
  uint32_t highest = 0;  // a negative entry reads as a huge one
  for (int64_t at = 0; at < rows * tokens; at++) highest = std::max<uint32_t>(highest, table[at]);
  if (highest >= pool_pages) return 0;
  with_element(dtype, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T* pages = static_cast<T*>(pool);
    for (int64_t row = 0; bits && row < rows; row++) {
      Row<T> part(payload, row, rows, tokens, dim, bits);
      if (unpacking) unpack_row(pages, table + row * tokens, tokens, dim, bits, part);
      else pack_row(pages, table + row * tokens, tokens, dim, bits, part);
    }
    const int64_t page_bytes = 2 * dim * sizeof(T);
    for (int64_t at = 0, run; !bits && at < rows * tokens; at += run) {
      for (run = 1; at + run < rows * tokens && table[at + run] == table[at] + run;) run++;
      if (unpacking) memcpy(pages + table[at] * 2 * dim, payload + at * page_bytes, run * page_bytes);
      else memcpy(payload + at * page_bytes, pages + table[at] * 2 * dim, run * page_bytes);
    }
  });
  return 1;
}
