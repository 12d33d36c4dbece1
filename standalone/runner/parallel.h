#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace repro {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `work` once for each index, on all the cores that this process may use.
inline void parallel_for(int64_t count, const std::function<void(int64_t)>& work) {
  cpu_set_t cores;
  const int64_t usable = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  std::atomic<int64_t> next{0};
  std::vector<std::thread> threads(std::min(usable, count));
  for (std::thread& thread : threads)
    thread = std::thread([&] {
      for (int64_t index; (index = next++) < count;) work(index);
    });
  for (std::thread& thread : threads) thread.join();
}

}  // namespace repro
