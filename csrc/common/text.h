// String helpers.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "common/ranges.h"

namespace ucc_safe {

template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

std::string hex(std::uint64_t value);  // 16 digits
std::string join(const std::vector<std::string>& parts, std::string_view separator);
std::vector<std::string> split_list(std::string_view text);  // at commas; trimmed, none empty
std::string trim(std::string_view text);
std::string lower(std::string text);
std::string indent(std::string_view text, int spaces);  // every line
std::string clip(std::string_view text, std::size_t limit);
// Escapes the control characters that could act on a terminal, and keeps line breaks and tabs.
std::string printable(std::string_view text);
std::string environment(const char* name);  // empty if unset

// A string that never allocates, for signal handlers. It truncates what does not fit.
template <std::size_t Capacity>
class FixedText {
 public:
  FixedText& operator<<(std::string_view text) {
    size_ += text.copy(chars_.data() + size_, Capacity - size_);
    chars_[size_] = '\0';
    return *this;
  }
  template <std::integral Number>
  FixedText& operator<<(Number number) {
    std::array<char, 24> digits{};
    const char* end = std::to_chars(digits.begin(), digits.end(), number).ptr;
    return *this << std::string_view(digits.data(), end);
  }
  void clear() { chars_[size_ = 0] = '\0'; }
  std::string_view view() const { return {chars_.data(), size_}; }
  const char* c_str() const { return chars_.data(); }

 private:
  std::array<char, Capacity + 1> chars_{};
  std::size_t size_ = 0;
};

}  // namespace ucc_safe
