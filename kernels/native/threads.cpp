#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace {

// Workers spin this long: enough to cover the Python code between two kernels, yet an idle engine soon sleeps.
constexpr auto SPIN = std::chrono::microseconds(300);
constexpr int64_t MOST_THREADS = 512;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

thread_local bool in_task = false;

struct alignas(8) Tasks {
  uint32_t first, end;
};

// One thread's run of a job's tasks. It takes them from the front, so that it reads memory in one stream and can
// prefetch for its next task. Threads that have finished their own take from the back.
class alignas(64) Share {
 public:
  void assign(uint32_t first, uint32_t end) { left = Tasks{first, end}; }

  // Takes a quarter of what is left, if anything is. Claims should be few: each waits for all pending prefetches.
  Tasks claim(bool from_front) {
    Tasks seen = left.load();
    while (seen.first < seen.end) {
      const uint32_t count = std::max<uint32_t>((seen.end - seen.first) / 4, 1);
      const uint32_t cut = from_front ? seen.first + count : seen.end - count;
      const Tasks front{seen.first, cut}, back{cut, seen.end};
      if (left.compare_exchange_weak(seen, from_front ? back : front)) return from_front ? front : back;
    }
    return seen;
  }

 private:
  std::atomic<Tasks> left{Tasks{0, 0}};
};

struct Pool {
  std::mutex caller, sleep;
  std::condition_variable wake;
  std::atomic<int64_t> threads{1};  // the caller is thread 0
  std::atomic<int> sleepers{0};
  Share shares[MOST_THREADS];
  // A worker claims a task before it reads the job's fields, and the job cannot end while a claimed task is unfinished.
  alignas(64) std::atomic<uint64_t> jobs{0};
  void (*task)(void*, int64_t) = nullptr;
  void* context = nullptr;
  alignas(64) std::atomic<int64_t> unfinished{0};

  void drain(int64_t thread) {
    int64_t done = 0;
    in_task = true;
    for (int64_t other = 0, count = threads; other < count; other++) {
      Share& share = shares[(thread + other) % count];
      for (Tasks own = share.claim(other == 0); own.first < own.end; own = share.claim(other == 0)) {
        for (int64_t index = own.first; index < own.end; index++) task(context, index);
        done += own.end - own.first;
      }
    }
    in_task = false;
    if (done) unfinished -= done;
  }

  void work(int64_t thread) {
    for (;;) {
      const uint64_t seen = jobs;
      drain(thread);
      auto until = std::chrono::steady_clock::now() + SPIN;
      while (jobs == seen && std::chrono::steady_clock::now() < until) relax();
      if (jobs != seen) continue;
      std::unique_lock<std::mutex> lock(sleep);
      sleepers++;
      wake.wait(lock, [&] { return jobs != seen; });
      sleepers--;
    }
  }
};

Pool& pool = *new Pool;  // never destroyed: its detached threads outlive static destructors

}  // namespace

int64_t thread_count() { return pool.threads; }

void run_tasks(int64_t count, void (*task)(void*, int64_t), void* context) {
  if (count <= 1 || in_task) {  // a loop inside a task stays on that task's thread
    for (int64_t index = 0; index < count; index++) task(context, index);
    return;
  }
  std::lock_guard<std::mutex> only_caller(pool.caller);
  pool.task = task;
  pool.context = context;
  pool.unfinished = count;
  for (int64_t thread = 0, threads = pool.threads; thread < threads; thread++)
    pool.shares[thread].assign(count * thread / threads, count * (thread + 1) / threads);
  pool.jobs++;
  if (pool.sleepers.load() > 0) {
    std::lock_guard<std::mutex> lock(pool.sleep);
    pool.wake.notify_all();
  }
  pool.drain(0);
  for (int spins = 0; pool.unfinished.load() > 0; spins++) {
    if (spins < 2000) relax();
    else std::this_thread::yield();  // a worker was preempted in the middle of a task
  }
}

// Grows the pool to `threads`, the caller included.
EXPORT void evoke_use_threads(int64_t threads) {
  std::lock_guard<std::mutex> only_caller(pool.caller);
  while (pool.threads < std::min(threads, MOST_THREADS)) std::thread([thread = pool.threads++] { pool.work(thread); }).detach();
}
