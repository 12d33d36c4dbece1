// Files whose errors name the path and the cause.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstring>

#include "failure.h"

namespace repro {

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

// Where this executable is, with a final slash.
inline std::string own_folder() {
  char path[PATH_MAX];
  const ssize_t length = readlink("/proc/self/exe", path, sizeof path);
  if (length < 0) throw Failure{Exit::bad_input, format("/proc/self/exe: %s", strerror(errno))};
  const std::string executable(path, length);
  return executable.substr(0, executable.rfind('/') + 1);
}

}  // namespace repro
