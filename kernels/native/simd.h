// Vector types and loads for whichever instruction set this file is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define ALWAYS_INLINE __attribute__((always_inline))  // for lambdas
#define INLINE inline ALWAYS_INLINE
#define NOINLINE __attribute__((noinline))

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;  // NEON or SSE2
#endif

using Floats = float __attribute__((vector_size(LANES * 4)));
using Words = uint32_t __attribute__((vector_size(LANES * 4)));
using Integers = int32_t __attribute__((vector_size(LANES * 4)));
using Halves = uint16_t __attribute__((vector_size(LANES * 2)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };
enum DType : int64_t { FLOAT32 = 0, BFLOAT16 = 1, FLOAT16 = 2, INT8 = 3, INT4 = 4 };  // as in native.py

// Calls body with a null pointer of the element type that dtype names.
template <class Body> INLINE void with_element(int64_t dtype, Body body) {
  if (dtype == BFLOAT16) body(static_cast<BFloat16*>(nullptr));
  else if (dtype == FLOAT16) body(static_cast<Float16*>(nullptr));
  else body(static_cast<float*>(nullptr));
}

template <class T> INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class To, class From> INLINE To bit_cast(From value) { return read<To>(&value); }

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE void store(float* to, Floats value) { memcpy(to, &value, sizeof value); }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// Moves a float16's bits into place and rescales the exponent, which is right for subnormals too.
template <class Real, class Bits> INLINE Real widen_float16(Bits half) {
  Bits magnitude = bit_cast<Bits>(bit_cast<Real>((half & 0x7fff) << 13) * 0x1p112f);
  Bits special = (((half & 0x7c00) + 0x0400) >> 15) * 0x7f800000;  // infinity or NaN
  return bit_cast<Real>(magnitude | special | ((half & 0x8000) << 16));
}

INLINE float widen(float value) { return value; }
INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
INLINE float widen(Float16 value) { return widen_float16<float>(uint32_t{value.bits}); }

INLINE Integers lane_numbers() {
  static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Integers>(NUMBERS);
}

INLINE Words load_halves(const void* from) { return __builtin_convertvector(read<Halves>(from), Words); }

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const BFloat16* from) {  // a shuffle puts each number into the high half of its word
#if defined(__AVX512F__)
  const __m512i order = (__m512i)(lane_numbers() << 16);
  return (Floats)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, order, _mm512_castsi256_si512(read<__m256i>(from)));
#elif defined(__AVX2__)
  const __m256i order = (__m256i)(lane_numbers() * 0x02020000 + 0x0100ffff);
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), order);
#else
  return (Floats)(load_halves(from) << 16);
#endif
}
INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  return widen_float16<Floats>(load_halves(from));
#endif
}

// Loads the first `lanes` elements, and zeros for the others.
template <class T> INLINE Floats load(const T* from, int lanes) {
  if (lanes == LANES) return load(from);
  T some[LANES] = {};
#if defined(__AVX512F__)
  const __m512i bytes = _mm512_maskz_loadu_epi8((uint64_t{1} << lanes * sizeof(T)) - 1, from);
  memcpy(some, &bytes, sizeof some);
#else
  for (int lane = 0; lane < lanes; lane++) some[lane] = from[lane];
#endif
  return load(some);
}

// Stores the first `lanes` elements.
INLINE void store(float* to, Floats value, int lanes) { memcpy(to, &value, lanes * sizeof(float)); }

// Covers `count` elements with calls of body(first, lanes). Only the last may have less than a whole vector.
template <class Body> INLINE void for_vectors(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + LANES <= count; first += LANES) body(first, LANES);
  if (first < count) body(first, count % LANES);
}

// Rounds a count of elements up.
INLINE int64_t whole_vectors(int64_t count) { return (count + LANES - 1) / LANES * LANES; }

// Each narrow() rounds to the nearest value, ties to even, as torch does.
INLINE void narrow(float value, float* to) { *to = value; }
INLINE void narrow(float value, BFloat16* to) {
  uint32_t bits = bit_cast<uint32_t>(value);
  to->bits = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}
INLINE void narrow(float value, Float16* to) {
  uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff, half;
  if (magnitude > 0x7f800000) half = 0x7e00;        // NaN
  else if (magnitude >= 0x47800000) half = 0x7c00;  // too large
  else if (magnitude < 0x38800000)                  // subnormal: adding 0.5 makes the FPU round at 2^-24
    half = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  else half = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  to->bits = half | ((bits >> 16) & 0x8000);
}

INLINE float sum(Floats value) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(value);
#elif defined(__AVX2__)
  __m128 four = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
#else
  return (value[0] + value[2]) + (value[1] + value[3]);
#endif
}

INLINE float highest(Floats value) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(value);
#else
  float found = value[0];
  for (int lane = 1; lane < LANES; lane++) found = value[lane] > found ? value[lane] : found;
  return found;
#endif
}

// Lane i of the result is the sum of vectors[i]. That takes a third of the instructions of summing each alone.
template <int COUNT = LANES> INLINE Floats sum_each(const Floats* vectors) {
  if constexpr (COUNT == 1) return vectors[0];
  else {
    Floats a = sum_each<COUNT / 2>(vectors), b = sum_each<COUNT / 2>(vectors + COUNT / 2);
#if defined(__AVX512F__)
    __m512i evens = (__m512i)(2 * lane_numbers()), odds = (__m512i)(2 * lane_numbers() + 1);
    return _mm512_permutex2var_ps(a, evens, b) + _mm512_permutex2var_ps(a, odds, b);
#elif defined(__AVX2__)
    if (COUNT < LANES) return _mm256_hadd_ps(a, b);  // within each half, which the last step adds up
    return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
#else
    return Floats{a[0], a[2], b[0], b[2]} + Floats{a[1], a[3], b[1], b[3]};
#endif
  }
}

// e^x to about 2e-7, as 2^n times a Taylor series of the remainder. Exactly 0 below -87.
INLINE Floats exponential(Floats x) {
  const Floats low = splat(-87.0f), high = splat(88.0f), rounder = splat(0x1.8p23f);
  Floats clamped = maximum(x < high ? x : high, low);
  Floats shifted = clamped * 1.44269504f + rounder, n = shifted - rounder;
  Floats r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = ((((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
  return x < low ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE float dot(const float* a, const float* b, int64_t count) {
  Floats partial{};
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) partial += load(a + i) * load(b + i);
  float total = sum(partial);
  for (; i < count; i++) total += a[i] * b[i];
  return total;
}

struct Rotated {
  Floats low, high;
};

// RoPE on some of a head's pairs (i, i + half). `turn` holds the angles' cosines, and `half` later their sines.
template <class T> INLINE Rotated rotated(const T* from, const float* turn, int64_t half, int lanes) {
  const Floats x = load(from, lanes), y = load(from + half, lanes);
  const Floats cos = load(turn, lanes), sin = load(turn + half, lanes);
  return {x * cos - y * sin, y * cos + x * sin};
}
