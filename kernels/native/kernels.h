// The kernels that layers.cpp calls. Each is described where it is defined.
#pragma once

#include <cstring>

#include "threads.h"

EXPORT void evoke_linear(const float* x, int64_t rows, int64_t depth, void* weights, int64_t dtype, int64_t columns,
                         int64_t may_round, const float* bias, const float* residual, float* out);
EXPORT void evoke_rms_norm(const float* x, int64_t rows, int64_t width, const float* weight, double epsilon, float* out);
EXPORT void evoke_swiglu(const float* x, int64_t rows, int64_t width, float* out);
EXPORT int64_t evoke_rope(const float* x, int64_t rows, int64_t row_stride, int64_t heads, int64_t dim,
                          const int32_t* positions, const float* turns, int64_t turn_count, float* out);
EXPORT int64_t evoke_write(const float* keys, int64_t key_stride, const float* values, int64_t value_stride,
                           int64_t rows, int64_t heads, int64_t dim, const int32_t* table, void* pool,
                           int64_t pool_pages, int64_t dtype);
EXPORT int64_t evoke_attend(const float* queries, const int32_t* query_positions, int64_t tokens, int64_t heads,
                            int64_t group, int64_t dim, void* pool, int64_t pool_pages, int64_t dtype,
                            const int32_t* pages, int64_t page_stride, const int32_t* positions,
                            int64_t position_stride, int64_t length, const float* turns, int64_t turn_count,
                            int64_t window, double soft_cap, float* mass, int64_t mass_stride, int64_t peak,
                            float* out, const float* sinks);
