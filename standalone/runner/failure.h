// How the program ends.
#pragma once

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <string>

namespace repro {

enum class Exit { passed = 0, mismatch = 1, bad_input = 2, cuda_error = 3, no_gpu = 4 };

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

}  // namespace repro
