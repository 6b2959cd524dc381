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
