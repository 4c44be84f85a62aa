// The key-value store operations that bootstrap needs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace ucc_safe {

// Thread-safe. A call may block or throw, and its result is not trusted.
class Store {
 public:
  virtual ~Store() = default;

  virtual void put(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> peek(const std::string& key) = 0;  // does not wait for the key
  virtual std::int64_t add(const std::string& counter, std::int64_t amount) = 0;
  virtual void erase(const std::string& key) = 0;  // if the store supports it
  // A file store has no server, and any rank that holds its lock can stall it.
  virtual bool is_file() const { return false; }
};

}  // namespace ucc_safe
