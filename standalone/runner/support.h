// What every other file uses: exit statuses, files whose errors name the path, and a parallel loop.
#pragma once

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

namespace repro {

enum class Exit { passed = 0, mismatch = 1, bad_input = 2, cuda_error = 3, no_gpu = 4 };

// Thrown to end the program with this status and message.
struct Failure {
  Exit exit;
  std::string message;
};

__attribute__((format(printf, 1, 2))) inline std::string format(const char* pattern, ...) {
  char text[8192];
  va_list values;
  va_start(values, pattern);
  vsnprintf(text, sizeof text, pattern, values);
  va_end(values);
  return text;
}

inline const char* name_of(Exit exit) {
  const char* names[] = {"passed", "mismatch", "bad input", "CUDA error", "no GPU"};
  return names[int(exit)];
}

class File {
 public:
  File(const std::string& path, const char* mode) : path_(path), file_(fopen(path.c_str(), mode)) { check(file_); }
  File(const File&) = delete;
  ~File() { fclose(file_); }

  size_t size() const {
    struct stat status;
    check(fstat(fileno(file_), &status) == 0);
    if (S_ISDIR(status.st_mode)) throw Failure{Exit::bad_input, path_ + " is a folder"};
    return status.st_size;
  }

  void read(void* to, size_t bytes) { check(fread(to, 1, bytes, file_) == bytes); }
  void write(const void* from, size_t bytes) { check(fwrite(from, 1, bytes, file_) == bytes); }
  void flush() { check(fflush(file_) == 0); }

 private:
  void check(bool succeeded) const {
    if (!succeeded) throw Failure{Exit::bad_input, path_ + ": " + strerror(errno)};
  }

  std::string path_;
  FILE* file_;
};

inline std::string read_text(const std::string& path) {
  File file(path, "rb");
  std::string text(file.size(), '\0');
  file.read(text.data(), text.size());
  return text;
}

inline bool is_same_file(const std::string& one, const std::string& other) {
  struct stat first, second;
  return !stat(one.c_str(), &first) && !stat(other.c_str(), &second) && first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

// The directory of this executable, with a final slash.
inline std::string own_folder() {
  char path[PATH_MAX];
  const ssize_t length = readlink("/proc/self/exe", path, sizeof path);
  if (length < 0) throw Failure{Exit::bad_input, format("/proc/self/exe: %s", strerror(errno))};
  const std::string executable(path, length);
  return executable.substr(0, executable.rfind('/') + 1);
}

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

// Calls `work` with the offset and the size of each run of that many bytes. A run is worth starting a thread for.
inline void parallel_runs(size_t bytes, const std::function<void(size_t, size_t)>& work) {
  constexpr size_t kRun = 2 << 20;
  parallel_for((bytes + kRun - 1) / kRun, [&](int64_t run) { work(run * kRun, std::min(kRun, bytes - run * kRun)); });
}

}  // namespace repro
