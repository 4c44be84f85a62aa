// Async-signal-safe JSON output.
#pragma once

#include "common/bytes.h"
#include "common/text.h"

namespace ucc_safe {

using JsonText = FixedText<512 * kKiB>;

// The inside of a JSON string. Long text is cut off, and invalid UTF-8 becomes U+FFFD. The output
// is pure ASCII, because torchrun reads the error file in the locale's encoding.
struct JsonEscaped {
  std::string_view text;
};
JsonText& operator<<(JsonText& json, JsonEscaped escaped);

// `"name": "text"`
struct JsonField {
  std::string_view name;
  std::string_view text;
};
inline JsonText& operator<<(JsonText& json, JsonField field) {
  return json << "\"" << field.name << "\": \"" << JsonEscaped{field.text} << "\"";
}

}  // namespace ucc_safe
