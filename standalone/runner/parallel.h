#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <system_error>
#include <thread>
#include <vector>

namespace repro {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `work` once for each index, on as many of this process's cores as it can get threads for.
inline void parallel_for(int64_t count, const std::function<void(int64_t)>& work) {
  constexpr int64_t kMostThreads = 32;
  cpu_set_t cores;
  const int64_t usable = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  std::atomic<int64_t> next{0};
  const auto drain = [&] {
    for (int64_t index; (index = next++) < count;) work(index);
  };
  std::vector<std::thread> helpers;
  try {
    for (int64_t i = 1; i < std::min({usable, count, kMostThreads}); i++) helpers.emplace_back(drain);
  } catch (const std::system_error&) {
  }
  drain();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace repro
