#include "diagnostics/json.h"

#include <bit>

namespace ucc_safe {
namespace {

constexpr std::size_t kMaxFieldBytes = 32 * kKiB;

// The length of the well-formed UTF-8 sequence at the start of `text`, or 0.
std::size_t sequence_length(std::string_view text) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(text[i]); };
  const unsigned lead = byte(0);
  const std::size_t length = std::countl_one(byte(0));
  if (length == 0) {
    return 1;
  }
  if (lead < 0xc2 || lead > 0xf4 || length > text.size()) {
    return 0;
  }
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0) != 0x80) {
      return 0;
    }
  }
  const bool overlong = (lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xf0 && byte(1) < 0x90);
  const bool not_a_scalar = (lead == 0xed && byte(1) > 0x9f) || (lead == 0xf4 && byte(1) > 0x8f);
  return overlong || not_a_scalar ? 0 : length;
}

}  // namespace

JsonText& operator<<(JsonText& json, JsonEscaped escaped) {
  const auto put_unit = [&](unsigned unit) {
    json << "\\u";
    for (int shift = 12; shift >= 0; shift -= 4) {
      json << std::string_view("0123456789abcdef").substr((unit >> shift) & 0xf, 1);
    }
  };
  std::string_view text = escaped.text.substr(0, kMaxFieldBytes);
  while (!text.empty()) {
    const std::size_t length = sequence_length(text);
    unsigned code = length == 0 ? 0xfffd : text[0] & (length == 1 ? 0x7f : 0x7f >> length);
    for (std::size_t i = 1; i < length; ++i) {
      code = code << 6 | (text[i] & 0x3f);
    }
    if (code == '\n') {
      json << "\\n";
    } else if (code >= ' ' && code <= '~') {
      json << (code == '"' || code == '\\' ? "\\" : "") << text.substr(0, 1);
    } else if (code > 0xffff) {
      put_unit(0xd800 + ((code - 0x10000) >> 10));
      put_unit(0xdc00 + (code & 0x3ff));
    } else {
      put_unit(code);
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return json;
}

}  // namespace ucc_safe
