// Enough JSON to read the manifest and write a report, so that the folder builds with no other library.
#pragma once

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "support.h"

namespace repro {

// Asking for what a value does not hold throws a Failure that names the value.
class Json {
 public:
  static Json parse(const std::string& text, const std::string& name) {
    const char* at = text.c_str();
    if (text.rfind("\xef\xbb\xbf", 0) == 0) at += 3;  // some editors add a byte order mark
    Json value(at, name, 0);
    if (skip_space(at) != text.c_str() + text.size()) value.refuse("goes on after its end");
    return value;
  }

  bool is_text() const { return kind_ == Kind::text; }
  bool is_number() const { return kind_ == Kind::number; }

  const std::string& text() const { return expect(Kind::text, "a string").text_; }
  double number() const { return expect(Kind::number, "a number").number_; }
  bool flag() const { return expect(Kind::flag, "true or false").number_; }
  const std::vector<Json>& items() const { return expect(Kind::list, "a list").items_; }

  int64_t integer(int64_t least = 0, int64_t most = int64_t(1) << 48) const {
    if (!(number() >= least && number() <= most && number() == std::floor(number())))
      refuse(format("must be a whole number from %ld to %ld", least, most));
    return number();
  }

  // A member of this object, or nullptr if it is absent or null.
  const Json* find(const char* key) const {
    for (const Json& member : expect(Kind::object, "an object").items_)
      if (member.key_ == key && member.kind_ != Kind::null) return &member;
    return nullptr;
  }

  const Json& operator[](const char* key) const {
    if (!find(key)) refuse(format("lacks \"%s\"", key));
    return *find(key);
  }

  const Json& at(size_t index) const {
    if (index >= items().size()) refuse("is too short");
    return items_[index];
  }

  [[noreturn]] void refuse(const std::string& error) const { throw Failure{Exit::bad_input, name_ + " " + error}; }

 private:
  enum class Kind { null, flag, number, text, list, object };
  static constexpr int kMaxDepth = 1000;

  Json(const char*& at, const std::string& name, int depth) : name_(name) {
    if (depth > kMaxDepth) refuse("is nested too deeply");
    if (take(at, "null")) {
      kind_ = Kind::null;
    } else if ((number_ = take(at, "true")) || take(at, "false")) {
      kind_ = Kind::flag;
    } else if (*at == '"') {
      kind_ = Kind::text;
      text_ = read_text(at);
    } else if (*at == '[' || *at == '{') {
      kind_ = *at++ == '[' ? Kind::list : Kind::object;
      read_items(at, depth);
    } else {
      char* end;
      number_ = strtod(at, &end);
      require(end != at && std::isfinite(number_));
      at = end;
    }
  }

  void read_items(const char*& at, int depth) {
    const char* closing = kind_ == Kind::list ? "]" : "}";
    while (!take(at, closing)) {
      require(items_.empty() || take(at, ","));
      const std::string key = kind_ == Kind::list ? format("%zu", items_.size()) : read_text(at);
      require(kind_ == Kind::list || take(at, ":"));
      items_.push_back(Json(at, name_ + (depth ? "." : ": ") + key, depth + 1));
      items_.back().key_ = key;
    }
  }

  // No string that the program uses has an escape, so they are stepped over and not decoded.
  std::string read_text(const char*& at) const {
    require(take(at, "\""));
    const char* start = at;
    for (; *at != '"'; at += *at == '\\' && at[1] ? 2 : 1) require(*at);
    return std::string(start, at++);
  }

  static const char* skip_space(const char* at) { return at + strspn(at, " \t\r\n"); }

  static bool take(const char*& at, const char* word) {
    at = skip_space(at);
    return strncmp(at, word, strlen(word)) == 0 && (at += strlen(word));
  }

  void require(bool is_valid) const {
    if (!is_valid) refuse("is not valid JSON");
  }

  const Json& expect(Kind kind, const char* wanted) const {
    if (kind_ != kind) refuse(format("must be %s", wanted));
    return *this;
  }

  Kind kind_ = Kind::number;
  double number_ = 0;
  std::string name_, key_, text_;
  std::vector<Json> items_;
};

inline std::string to_json(double number) { return std::isfinite(number) ? format("%.15g", number) : "null"; }

inline std::string to_json(const std::string& text) {
  std::string quoted = "\"";
  for (unsigned char c : text) quoted += c < ' ' || c == '"' || c == '\\' ? format("\\u%04x", c) : std::string(1, c);
  return quoted + '"';
}

}  // namespace repro
