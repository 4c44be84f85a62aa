// What emulations read from a kernel's demangled name and its arguments.
#pragma once

#include <cstdint>
#include <string_view>

#include "model/floats.h"

namespace cudasim {

inline bool has(std::string_view name, std::string_view part) {
  return name.find(part) != name.npos;
}

// What follows the first `start`, up to the next `end`. Empty if there is no `start`.
inline std::string_view between(std::string_view name, std::string_view start,
                                std::string_view end) {
  if (!has(name, start)) {
    return {};
  }
  name.remove_prefix(name.find(start) + start.size());
  return name.substr(0, name.find(end));
}

template <typename T>
T argument(void** arguments, int index) {
  return *static_cast<T*>(arguments[index]);
}

// Calls `body` with a value of the named type and one of the type that torch computes it in.
// Returns its answer, or false for an unknown type.
bool with_real_type(std::string_view type, const auto& body) {
  const auto as = [&](std::string_view name, auto stored, auto wide) {
    return type == name && body(stored, wide);
  };
  const auto plain = [&](std::string_view name, auto stored) { return as(name, stored, stored); };
  return plain("float", float{}) || plain("double", double{}) || as("c10::Half", Half{}, float{}) ||
         as("c10::BFloat16", BFloat16{}, float{}) || plain("signed char", std::int8_t{}) ||
         plain("unsigned char", std::uint8_t{}) || plain("short", std::int16_t{}) ||
         plain("unsigned short", std::uint16_t{}) || plain("int", std::int32_t{}) ||
         plain("unsigned int", std::uint32_t{}) || plain("long", std::int64_t{}) ||
         plain("unsigned long", std::uint64_t{}) || plain("bool", std::uint8_t{});
}

// The type of the real and imaginary parts, or the type itself if it is not complex.
inline std::string_view part_of(std::string_view type) {
  return type.starts_with("c10::complex<") ? between(type, "<", ">") : type;
}

// Zero for an unknown type.
inline std::size_t size_of_type(std::string_view type) {
  std::size_t size = type.starts_with("c10::Float8_") ? 1 : 0;
  with_real_type(part_of(type), [&](auto stored, auto) { return (size = sizeof stored) > 0; });
  return part_of(type) == type ? size : 2 * size;
}

}  // namespace cudasim
