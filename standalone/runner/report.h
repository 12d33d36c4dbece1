// What the program prints: text as it goes, so that a crash loses nothing, or one JSON object at the end.
#pragma once

#include "json.h"

namespace repro {

class Report {
 public:
  explicit Report(const bool& is_json) : is_json_(is_json) {}

  void line(const char* label, const std::string& text) const {
    if (is_json_) return;
    printf("%-9s %s\n", label, text.c_str());
    fflush(stdout);
  }

  template <class Value>
  void field(const char* key, const Value& value) {
    fields_ += format(", \"%s\": ", key) + to_json(value);
  }

  // A count that is zero unless the kernel is wrong.
  void fault(const char* key, int64_t count, const std::string& what) {
    field(key, count);
    if (count) line("MISMATCH", format("%ld %s", count, what.c_str()));
    has_faults_ |= count != 0;
  }

  Exit verdict() const { return has_faults_ ? Exit::mismatch : Exit::passed; }

  void finish(Exit exit, const std::string& error) {
    if (!error.empty()) {
      fprintf(stderr, "repro: %s: %s\n", name_of(exit), error.c_str());
      field("error", error);
    } else {
      line("result", name_of(exit));
    }
    if (is_json_) printf("{\"version\": 1, \"result\": \"%s\"%s}\n", name_of(exit), fields_.c_str());
    fflush(stdout);
  }

 private:
  const bool& is_json_;
  bool has_faults_ = false;
  std::string fields_;
};

}  // namespace repro
