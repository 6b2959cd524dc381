#include "threads.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace {

// Workers spin this long: enough to cover the Python code between two kernels, yet an idle engine soon sleeps.
constexpr auto SPIN = std::chrono::microseconds(300);

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

thread_local bool in_task = false;

struct Pool {
  std::mutex caller, sleep;
  std::condition_variable wake;
  int64_t workers = 0;
  std::atomic<int> sleepers{0};
  // A worker claims a task before it reads the job's fields, and the job cannot end while a claimed task is unfinished.
  alignas(64) std::atomic<int64_t> unclaimed{0};
  std::atomic<int64_t> unfinished{0};
  int64_t count = 0;
  void (*task)(void*, int64_t) = nullptr;
  void* context = nullptr;

  void drain() {
    int64_t left = unclaimed.load();
    while (left > 0) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      in_task = true;
      task(context, count - left);
      in_task = false;
      unfinished.fetch_sub(1);
      left = unclaimed.load();
    }
  }

  void work() {
    for (;;) {
      drain();
      auto until = std::chrono::steady_clock::now() + SPIN;
      while (unclaimed.load() == 0 && std::chrono::steady_clock::now() < until) relax();
      if (unclaimed.load() > 0) continue;
      std::unique_lock<std::mutex> lock(sleep);
      sleepers++;
      wake.wait(lock, [this] { return unclaimed.load() > 0; });
      sleepers--;
    }
  }
};

Pool& pool = *new Pool;  // never destroyed: its detached threads outlive static destructors

}  // namespace

int64_t thread_count() { return pool.workers + 1; }

void run_tasks(int64_t count, void (*task)(void*, int64_t), void* context) {
  if (count <= 1 || in_task) {  // a loop inside a task stays on that task's thread
    for (int64_t index = 0; index < count; index++) task(context, index);
    return;
  }
  std::lock_guard<std::mutex> only_caller(pool.caller);
  pool.count = count;
  pool.task = task;
  pool.context = context;
  pool.unfinished = count;
  pool.unclaimed = count;
  if (pool.sleepers.load() > 0) {
    std::lock_guard<std::mutex> lock(pool.sleep);
    pool.wake.notify_all();
  }
  pool.drain();
  for (int spins = 0; pool.unfinished.load() > 0; spins++) {
    if (spins < 2000) relax();
    else std::this_thread::yield();  // a worker was preempted in the middle of a task
  }
}

// Grows the pool to `threads`, the caller included.
EXPORT void evoke_use_threads(int64_t threads) {
  std::lock_guard<std::mutex> only_caller(pool.caller);
  for (; pool.workers + 1 < threads; pool.workers++) std::thread([] { pool.work(); }).detach();
}
