#include "common/text.h"

#include <cstdlib>
#include <iomanip>

namespace ucc_safe {

std::string hex(std::uint64_t value) {
  return cat(std::hex, std::setw(16), std::setfill('0'), value);
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    text += &part == parts.data() ? "" : separator;
    text += part;
  }
  return text;
}

std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> parts;
  std::istringstream stream{std::string(text)};
  for (std::string part; std::getline(stream, part, ',');) {
    parts.push_back(trim(part));
  }
  std::erase(parts, "");
  return parts;
}

std::string trim(std::string_view text) {
  constexpr std::string_view kBlank = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(kBlank) + 1));
}

std::string lower(std::string text) {
  for (char& letter : text) {
    letter = std::tolower(letter, std::locale::classic());
  }
  return text;
}

std::string indent(std::string_view text, int spaces) {
  std::string indented;
  for (const char letter : text) {
    if (letter != '\n' && (indented.empty() || indented.back() == '\n')) {
      indented.append(spaces, ' ');
    }
    indented += letter;
  }
  return indented;
}

std::string clip(std::string_view text, std::size_t limit) {
  return text.size() <= limit ? std::string(text) : cat(text.substr(0, limit), "...");
}

std::string printable(std::string_view text) {
  std::string escaped;
  for (const unsigned char byte : text) {
    const bool is_c1 = byte >= 0x80 && byte < 0xa0 && escaped.ends_with('\xc2');  // in UTF-8
    if (is_c1 || byte == 0x7f || (byte < ' ' && byte != '\n' && byte != '\t')) {
      escaped.resize(escaped.size() - (is_c1 ? 1 : 0));
      escaped += "\\x" + hex(byte).substr(14);
    } else {
      escaped += static_cast<char>(byte);
    }
  }
  return escaped;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set one
  return value != nullptr ? value : "";
}

}  // namespace ucc_safe
