// The matmuls of a mixture of experts, in which each row has a weight of its own choice.
#include <algorithm>
#include <numeric>

#include "kernels.h"

namespace {

// experts.py builds this struct as an int64 tensor, so every field must be 8 bytes.
struct Expert {
  void* panels;
  int64_t dtype, may_round;
  const float* bias;
};

}  // namespace

// out[row] = x[row / copies] times the weight of experts[choices[row]]. Returns 0 and does nothing if there is no such.
EXPORT int64_t evoke_experts(const float* x, const int64_t* choices, int64_t rows, int64_t copies, const Expert* experts,
                             int64_t count, int64_t depth, int64_t columns, float* out) {
  if (std::any_of(choices, choices + rows, [=](int64_t choice) { return choice < 0 || choice >= count; })) return 0;
  std::vector<int64_t> order(rows), starts;
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [=](int64_t a, int64_t b) { return choices[a] < choices[b]; });
  for (int64_t at = 0; at < rows; at++)
    if (!at || choices[order[at]] != choices[order[at - 1]]) starts.push_back(at);
  const int64_t groups = starts.size();
  starts.push_back(rows);

  auto multiply = [&](int64_t group) {
    const int64_t *own = order.data() + starts[group], height = starts[group + 1] - starts[group];
    const Expert& expert = experts[choices[*own]];
    static thread_local std::vector<float> buffer;
    float *gathered = scratch(buffer, height * (depth + columns)), *product = gathered + height * depth;
    for (int64_t row = 0; row < height; row++) std::copy_n(x + own[row] / copies * depth, depth, gathered + row * depth);
    evoke_linear(gathered, height, depth, expert.panels, expert.dtype, columns, expert.may_round, expert.bias, nullptr, product);
    for (int64_t row = 0; row < height; row++) std::copy_n(product + row * columns, columns, out + own[row] * columns);
  };
  // If there are enough experts, a thread takes whole ones. Otherwise all threads share each.
  if (groups >= 4 * thread_count()) parallel_for(groups, multiply);
  else for (int64_t group = 0; group < groups; group++) multiply(group);
  return 1;
}
