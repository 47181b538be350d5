// A loop on XLA's own threads, which all of a process's CPU devices share.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "vectors.h"

// The multiplications below which another thread would come too late to help.
constexpr int64_t kWorthAThread = 1 << 16;

// Each thread starts on its own stretch of the tasks, so that it reads on through memory, and then helps the others.
// The caller is one of them, and waits only for tasks that have begun. So a busy pool delays it, but cannot block it.
template <typename Task>
void parallel_for(ffi::ThreadPool& pool, int64_t count, int64_t multiplications, const Task& task) {
  struct alignas(64) Stretch { std::atomic<int64_t> taken = 0; };
  struct Loop { std::vector<Stretch> stretches; std::atomic<int64_t> done = 0; };
  int64_t threads = std::max<int64_t>(1, std::min({pool.num_threads(), count, multiplications / kWorthAThread}));
  // A thread may start after the loop has ended, and then touches only this.
  auto loop = std::make_shared<Loop>();
  loop->stretches = std::vector<Stretch>(threads);
  auto work = [loop, threads, count, &task](int64_t own) {
    int64_t done = 0;
    for (int64_t turn = 0; turn < threads; turn++) {
      int64_t stretch = (own + turn) % threads;
      int64_t first = count * stretch / threads, end = count * (stretch + 1) / threads;
      for (int64_t index; (index = first + loop->stretches[stretch].taken++) < end; done++) task(index);
    }
    loop->done += done;
  };
  for (int64_t own = 1; own < threads; own++) pool.Schedule([work, own] { work(own); });
  work(0);
  for (int64_t spins = 0; loop->done < count; spins++) spins < 1024 ? _mm_pause() : std::this_thread::yield();
}
