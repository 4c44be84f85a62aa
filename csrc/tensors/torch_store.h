// Adapts a c10d::Store to the Store interface of bootstrap/.
#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "bootstrap/store.h"
#include "common/log.h"

namespace ucc_safe {

// It never calls wait(), which would stall other threads on a TCPStore. A store written in Python
// may lack check() and deleteKey(), so each key also has a counter that marks it as set.
class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void put(const std::string& key, const std::string& value) override {
    store_->set(key, std::vector<std::uint8_t>(value.begin(), value.end()));
    store_->add(flag(key), 1);
  }

  std::optional<std::string> peek(const std::string& key) override {
    return has(key) ? std::optional(store_->get_to_str(key)) : std::nullopt;
  }

  std::int64_t add(const std::string& counter, std::int64_t amount) override {
    return store_->add(counter, amount);
  }

  void erase(const std::string& key) override {
    store_->deleteKey(flag(key));
    store_->deleteKey(key);
  }

  bool is_file() const override {
    auto inner = store_;
    if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(inner.get())) {
      inner = prefixed->getUnderlyingNonPrefixStore();
    }
    return dynamic_cast<c10d::FileStore*>(inner.get()) != nullptr;
  }

 private:
  static std::string flag(const std::string& key) { return key + "?"; }

  bool has(const std::string& key) {
    try {
      if (can_check_) {
        return store_->check({key});
      }
    } catch (const std::exception& error) {
      log(Level::Debug, error.what());  // if the store is lost, add() below fails too
      can_check_ = false;
    }
    return store_->add(flag(key), 0) > 0;
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  std::atomic<bool> can_check_{true};
};

}  // namespace ucc_safe
