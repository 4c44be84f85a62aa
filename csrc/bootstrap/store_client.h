// One rank's patience with the store while a group is being made.
#pragma once

#include <memory>
#include <vector>

#include "bootstrap/store.h"
#include "bootstrap/store_envelope.h"
#include "common/blocking_pool.h"
#include "common/clock.h"

namespace ucc_safe {

struct Party {
  std::string name;
  int rank = 0;            // in the group
  std::vector<int> ranks;  // the members' global ranks

  int size() const { return static_cast<int>(ranks.size()); }
  int own_global_rank() const { return ranks[rank]; }
};

// Every store call has a deadline and heeds the Watch, even if the store's host is frozen. Trouble
// with the store becomes a BootstrapError. For one thread.
class Meeting {
 public:
  Meeting(std::shared_ptr<Store> store, Party party, Seconds timeout, Watch watch);

  const Party& party() const { return party_; }
  const std::shared_ptr<Store>& store() const { return store_; }
  Seconds timeout() const { return timeout_; }
  const Watch& watch() const { return watch_; }
  // Consulted first while the store is slow to answer, and told for how long: it may know why.
  using StoreWatch = std::function<void(Seconds silence)>;
  void set_store_watch(StoreWatch watch) { store_watch_ = std::move(watch); }

  void put(const std::string& key, const Record& record);
  std::optional<std::string> peek(const std::string& key);
  std::int64_t add(const std::string& counter, std::int64_t amount);
  void erase(std::vector<std::string> keys);

  // Polls `ready` with growing pauses. Returns false if `limit` passes first.
  bool wait_until(const std::function<bool()>& ready, Seconds limit);

  // Gives the Watch a moment to name a lost rank behind some trouble.
  void await_diagnosis();

  // Runs `last_steps` with short deadlines, and does not mind if they fail.
  void try_briefly(const std::function<void()>& last_steps);

  // `cannot make group "name": cause`
  Failure failure(std::vector<int> ranks, const std::string& cause) const;

 private:
  template <typename Access>
  auto access(Access call);

  std::shared_ptr<Store> store_;
  Party party_;
  Seconds timeout_;
  Seconds store_limit_;
  Watch watch_;
  StoreWatch store_watch_ = [](Seconds) {};
  Errands errands_;
};

}  // namespace ucc_safe
