// Serialization for the store and for the failure detector's sockets.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

namespace ucc_safe {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename T>
concept Primitive = std::is_arithmetic_v<T> || std::is_enum_v<T>;

// A struct is encodable if it lists its fields: `auto fields(auto& io) { io(a, b); }`.
class Encoder {
 public:
  template <typename... Values>
  void operator()(const Values&... values) {
    (put(values), ...);
  }
  std::string take() { return std::move(bytes_); }

 private:
  template <Primitive T>
  void put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void put(const std::string& text) {
    put(static_cast<std::uint32_t>(text.size()));
    bytes_ += text;
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(static_cast<std::uint32_t>(items.size()));
    for (const T& item : items) {
      put(item);
    }
  }
  template <typename... Kinds>
  void put(const std::variant<Kinds...>& value) {
    put(static_cast<std::uint32_t>(value.index()));
    std::visit(*this, value);
  }
  template <typename T>
  void put(const T& record) {
    const_cast<T&>(record).fields(*this);  // one field list serves both directions
  }

  std::string bytes_;
};

// Safe on untrusted input: it allocates in proportion to the input, and throws Malformed on bad
// data. An enum must end with a value named `Last`.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <typename... Values>
  void operator()(Values&... values) {
    (get(values), ...);
  }
  bool at_end() const { return rest_.empty(); }

 private:
  std::string_view take(std::size_t size) {
    if (size > rest_.size()) {
      throw Malformed("it is cut short");
    }
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }
  std::uint32_t length() {
    std::uint32_t value = 0;
    get(value);
    return value;
  }

  template <Primitive T>
  void get(T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = take(1)[0] != 0;
    } else {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    }
    if constexpr (std::is_enum_v<T>) {
      if (value > T::Last) {
        throw Malformed("it is of an unknown kind");
      }
    }
  }
  void get(std::string& text) { text = take(length()); }
  template <typename T>
  void get(std::vector<T>& items) {
    items.clear();
    for (std::uint32_t left = length(); left > 0; --left) {
      get(items.emplace_back());
    }
  }
  template <typename... Kinds>
  void get(std::variant<Kinds...>& value) {
    const std::array<std::variant<Kinds...>, sizeof...(Kinds)> kinds{Kinds()...};
    const std::uint32_t index = length();
    if (index >= kinds.size()) {
      throw Malformed("it is of an unknown kind");
    }
    std::visit(*this, value = kinds[index]);
  }
  template <typename T>
  void get(T& record) {
    record.fields(*this);
  }

  std::string_view rest_;
};

template <typename T>
std::string encode(const T& value) {
  Encoder encoder;
  encoder(value);
  return encoder.take();
}

template <typename T>
T decode(std::string_view bytes) {
  T value{};
  Decoder decoder(bytes);
  decoder(value);
  if (!decoder.at_end()) {
    throw Malformed("it is too long");
  }
  return value;
}

}  // namespace ucc_safe
