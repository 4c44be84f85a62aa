// The little that bootstrap asks of a key-value store.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace ucc_safe {

// Any thread may call. A call may block or throw, and what it returns is not trusted.
class Store {
 public:
  virtual ~Store() = default;

  virtual void put(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> peek(const std::string& key) = 0;  // does not wait for it
  virtual std::int64_t add(const std::string& counter, std::int64_t amount) = 0;
  virtual void erase(const std::string& key) = 0;  // where the store can
  // Then it has no host, and any rank that holds its lock can stall it.
  virtual bool is_file() const { return false; }
};

}  // namespace ucc_safe
