// Paged attention. Keys are stored before RoPE: each is rotated as it is read, and never written back.
#pragma once

#include <algorithm>
#include <cmath>

#include "threads.h"
#include "tile.h"

constexpr float MASKED = -1e30f;  // the score of a masked key

struct Attention {
  const float* queries;  // [tokens][heads * group][dim], already rotated
  const int32_t* query_positions;
  int64_t tokens, heads, group, dim;
  const int32_t *pages, *positions;  // [heads][length]; positions ascend
  int64_t page_stride, position_stride, length;
  int64_t head_pages;  // head h adds h times this to its page numbers, so that all heads can share one row of `pages`
  const float* turns;  // the RoPE table: each position's cosines, then its sines
  int64_t window;
  float* out;   // shaped like queries
  float* mass;  // [heads][length], accumulates attention weights; may be null
  int64_t mass_stride;
  bool peak;  // mass keeps each slot's highest weight instead of the sum
  float soft_cap;  // 0 for none
  const float* sinks;  // [heads * group]: a score that joins each head's softmax, and has no value; may be null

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
  int64_t dim;

  Head(const Attention& a, const T* pool, int64_t head)
      : pool(pool + head * a.head_pages * 2 * a.dim), pages(a.pages + head * a.page_stride),
        positions(a.positions + head * a.position_stride), dim(a.dim) {}

  INLINE const T* page(int64_t slot) const { return pool + pages[slot] * 2 * dim; }
};

// Whether the first `length` entries of each row are in [0, limit).
bool within(const int32_t* table, int64_t rows, int64_t stride, int64_t length, int64_t limit);

// These trust their indices. The sequences of a call have the same heads.
void attend(const std::vector<Attention>& sequences, const void* pool, int64_t dtype);
void attend_one_token_each(const std::vector<Attention>& sequences, const void* pool, int64_t dtype);
void attend_many_tokens(const Attention& a, const void* pool, int64_t dtype);
