// Store client with deadlines, used to create a group.
#pragma once

#include <memory>
#include <vector>

#include "bootstrap/store.h"
#include "bootstrap/store_envelope.h"
#include "common/clock.h"
#include "common/codec.h"
#include "common/error.h"
#include "common/mismatch.h"
#include "common/process.h"

namespace ucc_safe {

struct GroupInfo {
  std::string name;
  int rank = 0;            // in the group
  std::vector<int> ranks;  // global ranks, indexed by group rank

  int size() const { return static_cast<int>(ranks.size()); }
  int own_global_rank() const { return ranks[rank]; }
};

// Every store call has a deadline and polls the CancelCheck, even if the store's host is frozen.
// Store errors become BootstrapErrors. Not thread-safe.
class StoreClient {
 public:
  StoreClient(std::shared_ptr<Store> store, GroupInfo group_info, Seconds timeout,
              CancelCheck cancel_check);

  const GroupInfo& group_info() const { return group_info_; }
  const std::shared_ptr<Store>& store() const { return store_; }
  Seconds timeout() const { return timeout_; }
  const CancelCheck& cancel_check() const { return cancel_check_; }
  // Called before the CancelCheck while a store call is stalled, with the time so far. It may throw
  // a more specific error.
  using StallHandler = std::function<void(Seconds stalled)>;
  void set_stall_handler(StallHandler handler) { stall_handler_ = std::move(handler); }

  void put(const std::string& key, std::uint64_t nonce, std::uint32_t round, std::string payload);
  std::optional<std::string> peek(const std::string& key);
  std::int64_t add(const std::string& counter, std::int64_t amount);
  void erase(std::vector<std::string> keys);

  // Polls `ready` with growing pauses. Returns false if `limit` passes first.
  bool wait_until(const std::function<bool()>& ready, Seconds limit);

  // After an error, waits briefly in case the CancelCheck reports a lost rank as the real cause.
  void await_diagnosis();

  // Runs `steps` with short deadlines and no CancelCheck. Errors are only logged.
  void best_effort(const std::function<void()>& steps);

  // `cannot make group "name": cause`
  Failure failure(std::vector<int> ranks, const std::string& cause) const;
  Failure damaged_record(int writer, const Malformed& error) const;  // takes a group rank
  // The failure "ranks disagree on `what`", unless all values are equal.
  std::optional<Failure> mismatch(const char* what, const std::vector<RankValue>& values) const;

 private:
  template <typename Access>
  auto access(Access call);

  std::shared_ptr<Store> store_;
  GroupInfo group_info_;
  Seconds timeout_;
  Seconds call_timeout_;
  CancelCheck cancel_check_;
  StallHandler stall_handler_ = [](Seconds) {};
};

}  // namespace ucc_safe
