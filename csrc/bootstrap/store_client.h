// One rank's patience with the store while a group is being made.
#pragma once

#include <memory>
#include <vector>

#include "bootstrap/store.h"
#include "bootstrap/store_envelope.h"
#include "common/blocking_pool.h"
#include "common/clock.h"

namespace ucc_safe {

struct GroupInfo {
  std::string name;
  int rank = 0;            // in the group
  std::vector<int> ranks;  // the members' global ranks

  int size() const { return static_cast<int>(ranks.size()); }
  int own_global_rank() const { return ranks[rank]; }
};

// Every store call has a deadline and heeds the CancelCheck, even if the store's host is frozen.
// Trouble with the store becomes a BootstrapError. For one thread.
class StoreClient {
 public:
  StoreClient(std::shared_ptr<Store> store, GroupInfo group_info, Seconds timeout,
              CancelCheck cancel_check);

  const GroupInfo& group_info() const { return group_info_; }
  const std::shared_ptr<Store>& store() const { return store_; }
  Seconds timeout() const { return timeout_; }
  const CancelCheck& cancel_check() const { return cancel_check_; }
  // Consulted first while the store is slow to answer, and told for how long: it may know why.
  using StallHandler = std::function<void(Seconds silence)>;
  void set_stall_handler(StallHandler cancel_check) { stall_handler_ = std::move(cancel_check); }

  void put(const std::string& key, const StoreEnvelope& record);
  std::optional<std::string> peek(const std::string& key);
  std::int64_t add(const std::string& counter, std::int64_t amount);
  void erase(std::vector<std::string> keys);

  // Polls `ready` with growing pauses. Returns false if `limit` passes first.
  bool wait_until(const std::function<bool()>& ready, Seconds limit);

  // Gives the CancelCheck a moment to name a lost rank behind some trouble.
  void await_diagnosis();

  // Runs `last_steps` with short deadlines, and does not mind if they fail.
  void try_briefly(const std::function<void()>& last_steps);

  // `cannot make group "name": cause`
  Failure failure(std::vector<int> ranks, const std::string& cause) const;

 private:
  template <typename Access>
  auto access(Access call);

  std::shared_ptr<Store> store_;
  GroupInfo group_info_;
  Seconds timeout_;
  Seconds store_limit_;
  CancelCheck cancel_check_;
  StallHandler stall_handler_ = [](Seconds) {};
  BlockingPool blocking_pool_;
};

}  // namespace ucc_safe
