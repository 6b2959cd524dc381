// A small thread pool, so that the build needs no OpenMP.
#pragma once

#include <cstdint>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

int64_t thread_count();
void run_tasks(int64_t count, void (*task)(void*, int64_t), void* context);

// Calls body(0) ... body(count - 1) across all threads. Each thread mostly gets consecutive indices.
// No sum's order may depend on the thread count, so that results do not.
template <class Body> void parallel_for(int64_t count, Body body) {
  run_tasks(count, [](void* context, int64_t index) { (*static_cast<Body*>(context))(index); }, &body);
}

// Returns space for `count` values, aligned to a cache line, in a buffer that is reused between calls.
template <class T> T* scratch(std::vector<T>& buffer, int64_t count) {
  if (static_cast<int64_t>(buffer.size()) < count + 64) buffer.resize(count + 64);
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(buffer.data()) + 63) & ~uintptr_t{63});
}
