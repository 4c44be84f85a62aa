// The store that Gloo, NCCL and XCCL use for their own bootstrap.
#pragma once

#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "bootstrap/store.h"

namespace ucc_safe {

// Keys include this attempt's nonce and values a checksum, so the backend reads nothing stale or
// corrupt. Waits poll, so that they never block the real store and close() can end them.
// Thread-safe.
class ChecksummedStore final : public c10d::Store {
 public:
  ChecksummedStore(std::shared_ptr<ucc_safe::Store> store, std::uint64_t nonce,
                   const std::string& owner);

  // Every later call throws. Returns the keys that this rank has written.
  std::vector<std::string> close();

  void set(const std::string& key, const std::vector<std::uint8_t>& value) override;
  std::vector<std::uint8_t> get(const std::string& key) override;
  std::int64_t add(const std::string& key, std::int64_t amount) override;
  bool check(const std::vector<std::string>& keys) override;
  void wait(const std::vector<std::string>& keys) override;
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override;
  bool deleteKey(const std::string& key) override;
  std::int64_t getNumKeys() override;
  c10::intrusive_ptr<c10d::Store> clone() override;

 private:
  std::shared_ptr<ucc_safe::Store> store();

  const std::uint64_t nonce_;
  const std::string prefix_;
  std::mutex mutex_;
  std::shared_ptr<ucc_safe::Store> store_;
  std::vector<std::string> written_;
};

}  // namespace ucc_safe
