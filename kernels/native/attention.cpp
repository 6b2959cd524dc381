// Checks the indices of an attention call, and chooses its kernel.
#include "attention.h"

bool within(const int32_t* table, int64_t rows, int64_t stride, int64_t length, int64_t limit) {
  uint32_t highest = 0;  // a negative entry reads as a huge one
  for (int64_t row = 0; row < rows; row++)
    for (int64_t i = 0; i < length; i++) highest = std::max<uint32_t>(highest, table[row * stride + i]);
  return highest < limit;
}

void attend(const std::vector<Attention>& sequences, const void* pool, int64_t dtype) {
  std::vector<Attention> decodes;
  for (const Attention& a : sequences) {
    if (a.tokens == 1) decodes.push_back(a);
    else attend_many_tokens(a, pool, dtype);
  }
  if (!decodes.empty()) attend_one_token_each(decodes, pool, dtype);
}

// Returns 0 and does nothing if a page is outside the pool, or a position is outside the RoPE table.
EXPORT int64_t evoke_attend(const float* queries, const int32_t* query_positions, int64_t tokens, int64_t heads,
                            int64_t group, int64_t dim, void* pool, int64_t pool_pages, int64_t dtype,
                            const int32_t* pages, int64_t page_stride, const int32_t* positions,
                            int64_t position_stride, int64_t length, const float* turns, int64_t turn_count,
                            int64_t window, double soft_cap, float* mass, int64_t mass_stride, int64_t peak,
                            float* out, const float* sinks) {
  if (!within(pages, heads, page_stride, length, pool_pages) ||
      !within(positions, heads, position_stride, length, turn_count))
    return 0;
  Attention a{queries, query_positions, tokens, heads, group, dim, pages, positions, page_stride, position_stride,
              length, 0, turns, window, out, mass, mass_stride, peak != 0, static_cast<float>(soft_cap), sinks};
  attend({a}, pool, dtype);
  return 1;
}
