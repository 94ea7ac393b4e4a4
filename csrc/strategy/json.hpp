// Finds values in the JSON form of a model's config, without copying or allocating.
#pragma once

#include <cstddef>
#include <string_view>

namespace tritonbatch::strategy {

// The text of one JSON value. It is empty for a value that is absent.
class Json {
 public:
  explicit Json(std::string_view text = {}) : text_(text) {}

  bool exists() const { return !text_.empty(); }

  // The member of this object with that name. Members of nested objects are not considered.
  Json operator[](std::string_view name) const {
    std::string_view rest = text_;
    skip_separators(rest);
    if (rest.empty() || rest.front() != '{') return Json();
    rest.remove_prefix(1);
    for (Json key = take(rest); key.exists(); key = take(rest)) {
      const Json value = take(rest);
      if (key.unquoted() == name) return value;
    }
    return Json();
  }

  // A string without its quotes and with its escapes left as they are, or a number's digits.
  std::string_view unquoted() const {
    const bool quoted = text_.size() >= 2 && text_.front() == '"';
    return quoted ? std::string_view(text_.data() + 1, text_.size() - 2) : text_;
  }

 private:
  static bool is_separator(char letter) {
    return letter == ',' || letter == ':' || is_space(letter);
  }

  static bool is_space(char letter) {
    return letter == ' ' || letter == '\n' || letter == '\r' || letter == '\t';
  }

  static void skip_separators(std::string_view& rest) {
    while (!rest.empty() && is_separator(rest.front())) rest.remove_prefix(1);
  }

  // Removes the next key or value from `rest`. At the end of an object there is none.
  static Json take(std::string_view& rest) {
    skip_separators(rest);
    size_t size = 0, depth = 0;
    for (bool in_string = false, escaped = false; size < rest.size(); ++size) {
      const char letter = rest[size];
      if (in_string) {
        in_string = escaped || letter != '"';
        escaped = !escaped && letter == '\\';
      } else if (letter == '"') {
        in_string = true;
      } else if (letter == '{' || letter == '[') {
        ++depth;
      } else if (letter == '}' || letter == ']') {
        if (depth == 0) break;
        --depth;
      } else if (depth == 0 && is_separator(letter)) {
        break;
      }
    }
    const Json value(std::string_view(rest.data(), size));
    rest.remove_prefix(size);
    return value;
  }

  std::string_view text_;
};

}  // namespace tritonbatch::strategy
