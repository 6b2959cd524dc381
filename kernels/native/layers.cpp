// Runs all decoder layers in one call; model/decoder.py does the same one kernel at a time. When decoding, Python's
// overhead between about 300 kernel calls would take a third of the time.
#include <algorithm>

#include "attention.h"
#include "kernels.h"

namespace {

// stack.py builds these four structs as int64 tensors, so every field must be 8 bytes.
struct Weight {
  void* panels;
  int64_t dtype, inputs, outputs, may_round;
  const float* bias;

  void operator()(const float* x, int64_t rows, const float* residual, float* out) const {
    evoke_linear(x, rows, inputs, panels, dtype, outputs, may_round, bias, residual, out);
  }
};

struct Layer {
  const float *attention_norm, *query_norm, *key_norm, *mlp_norm;
  int64_t window;
  Weight qkv, output, gate_up, down;
};

struct Shape {
  int64_t layers, hidden, heads, kv_heads, dim;
  const float* turns;
  int64_t turn_count;
};

struct View {
  int64_t rows, wants_output, length;
  const int32_t* slots;
  float* mass;  // [kv_heads][length], or null
};

}  // namespace

// Runs x[rows][hidden] through the layers. The views' rows are consecutive in x, and a position is an index into its
// view's slots. The last row of each view with wants_output moves to the front of x. Returns 0 on a bad index.
EXPORT int64_t evoke_layers(const Shape* shape, const Layer* layers, double epsilon, float* x, const int32_t* positions,
                            int64_t rows, const View* views, int64_t view_count, void* pool, int64_t pool_slots,
                            int64_t dtype) {
  const int64_t count = shape->layers, hidden = shape->hidden, turn_count = shape->turn_count;
  const int64_t heads = shape->heads, kv_heads = shape->kv_heads, dim = shape->dim;
  const float* turns = shape->turns;
  const int64_t width = heads * dim, stride = layers->qkv.outputs, inner = layers->down.inputs;
  const int64_t pool_pages = count * kv_heads * pool_slots;
  int64_t longest = 0, wanted = 0, measured = 0;
  for (const View* view = views; view < views + view_count; view++) {
    if (view->length > turn_count || !within(view->slots, 1, 0, view->length, pool_slots)) return 0;
    longest = std::max(longest, view->length);
    wanted += view->wants_output;
    measured += view->mass != nullptr;
  }

  static thread_local std::vector<float> buffers[6];
  static thread_local std::vector<int32_t> indices;
  float *normed = scratch(buffers[0], rows * hidden), *projected = scratch(buffers[1], rows * stride);
  float *queries = scratch(buffers[2], rows * width), *mixed = scratch(buffers[3], rows * width);
  float *gates = scratch(buffers[4], rows * 2 * inner), *gated = scratch(buffers[5], rows * inner);
  int32_t* iota = scratch(indices, longest + kv_heads * rows);
  int32_t* new_pages = iota + longest;
  for (int64_t at = 0; at < longest; at++) iota[at] = at;

  for (int64_t index = 0; index < count; index++) {
    const Layer& layer = layers[index];
    auto first_page = [&](int64_t head) { return (index * kv_heads + head) * pool_slots; };
    float *keys = projected + width, *values = keys + kv_heads * dim;
    evoke_rms_norm(x, rows, hidden, layer.attention_norm, epsilon, normed);
    layer.qkv(normed, rows, nullptr, projected);
    for (int64_t at = 0; layer.query_norm && at < rows * stride; at += stride) {
      evoke_rms_norm(projected + at, heads, dim, layer.query_norm, epsilon, projected + at);
      evoke_rms_norm(keys + at, kv_heads, dim, layer.key_norm, epsilon, keys + at);
    }
    for (int64_t v = 0, row = 0; v < view_count; v++)
      for (int64_t end = row + views[v].rows; row < end; row++) {
        if (positions[row] < 0 || positions[row] >= views[v].length) return 0;
        for (int64_t h = 0; h < kv_heads; h++) new_pages[h * rows + row] = first_page(h) + views[v].slots[positions[row]];
      }
    if (!evoke_write(keys, stride, values, stride, rows, kv_heads, dim, new_pages, pool, pool_pages, dtype)) return 0;
    const bool last = index == count - 1;
    if (last && !wanted && !measured) return 1;

    if (!evoke_rope(projected, rows, stride, heads, dim, positions, turns, turn_count, queries)) return 0;
    const char* own_pool = static_cast<char*>(pool) + first_page(0) * 2 * dim * (dtype == FLOAT32 ? 4 : 2);
    std::vector<Attention> sequences;
    for (int64_t v = 0, row = 0; v < view_count; row += views[v++].rows) {
      const View& view = views[v];
      sequences.push_back({queries + row * width, positions + row, view.rows, kv_heads, heads / kv_heads, dim, view.slots,
                           iota, 0, 0, view.length, pool_slots, turns, layer.window, mixed + row * width, view.mass,
                           view.length, false, 0.0f, nullptr});
    }
    attend(sequences, own_pool, dtype);
    if (last) {  // after the last layer, only the rows that need logits matter
      if (!wanted) return 1;
      for (int64_t v = 0, row = -1, kept = 0; v < view_count; v++) {
        row += views[v].rows;
        if (!views[v].wants_output) continue;
        memmove(x + kept * hidden, x + row * hidden, hidden * sizeof(float));
        memmove(mixed + kept++ * width, mixed + row * width, width * sizeof(float));
      }
      rows = wanted;
    }
    layer.output(mixed, rows, x, x);
    evoke_rms_norm(x, rows, hidden, layer.mlp_norm, epsilon, normed);
    layer.gate_up(normed, rows, nullptr, gates);
    evoke_swiglu(gates, rows, inner, gated);
    layer.down(gated, rows, x, x);
  }
  return 1;
}
