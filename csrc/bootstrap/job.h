// State shared by a default group and all its subgroups.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "bootstrap/network.h"
#include "common/settings.h"
#include "membership/membership_view.h"

namespace ucc_safe {

// An engine for one device type, as far as is known without opening a device.
struct DeviceEngine {
  std::string device_type;
  std::string name;
  std::string missing;  // why this process lacks it; empty if available

  void fields(auto& io) { io(device_type, name, missing); }
};

// A job outlives shrinks, which renumber global ranks. A job rank is the rank that a process had
// when the job started, and never changes. Thread-safe.
class Job {
 public:
  // This process's input to the handshake of a new job.
  struct JoinRequest {
    Settings settings;
    std::vector<DeviceEngine> device_engines;
    Listener listener = Listener();

    std::string payload() const;
  };

  // Which ranks rejected an engine, and why.
  struct Refusal {
    std::vector<int> job_ranks;
    std::string reason;
  };

  // Compares settings, chooses the network and starts the failure detector.
  Job(JoinRequest join_request, Rendezvous& rendezvous);

  std::uint64_t id() const { return id_; }
  int self() const { return self_; }
  const Settings& settings() const { return settings_; }
  const ProcessInfo& member(int job_rank) const { return members_.at(job_rank); }
  const Interface& interface_of(int job_rank) const { return interfaces_.at(job_rank); }
  const Interface& interface() const { return interface_of(self_); }
  std::string own_address() const { return spans_hosts() ? interface().address : kLoopback; }
  bool spans_hosts() const { return spans_hosts_; }
  bool is_starting() const { return world_group_ == 0; }  // it has had no default group yet
  MembershipView& view() const { return *view_; }
  bool has_devices() const { return !device_engines_of(self_).empty(); }
  const std::vector<DeviceEngine>& device_engines_of(int job_rank) const {
    return device_engines_.at(job_rank);
  }

  // The job ranks in the default group, indexed by global rank.
  std::vector<int> world() const;
  int global_rank(int job_rank) const { return index_of(world(), job_rank); }
  void set_world(std::vector<int> job_ranks);
  GroupId world_group() const { return world_group_; }
  void set_world_group(GroupId group) { world_group_ = group; }

  // "rank 2 (node7, pid 4411)"
  std::string name(int job_rank, int global_rank) const;
  // The error to raise for a peer in this state. `first` words it as the earliest failure.
  Failure loss(int job_rank, int global_rank, const PeerState& peer_state, bool first) const;

  // The earliest peer failure in the default group. A rank that left cleanly does not count.
  std::optional<Failure> first_loss() const;
  // Announces that this rank is shrinking the job, and returns the cause.
  Failure begin_shrink(const std::string& remark) const;
  std::optional<Failure> shrink_cause() const;  // once another rank has announced that

  // Caches refusals, so that a broken NIC delays only one group and not every subgroup.
  void cache_refusal(const std::string& engine, Refusal refusal);
  std::optional<std::string> cached_refusal(const std::string& engine,
                                            const std::vector<int>& job_ranks) const;

  // True the first time that this text is given.
  bool is_first_warning(const std::string& warning);

 private:
  Failure leave_failure(int job_rank, int global_rank) const;
  std::optional<Failure> earliest_loss(bool among_left) const;

  const Settings settings_;
  const std::uint64_t id_;
  const int self_;
  std::vector<ProcessInfo> members_;
  bool spans_hosts_ = false;
  std::vector<Interface> interfaces_;
  std::vector<std::vector<DeviceEngine>> device_engines_;

  std::atomic<GroupId> world_group_{0};

  mutable std::mutex mutex_;
  std::vector<int> world_;
  std::map<std::string, Refusal> refusals_;
  std::set<std::string> warnings_;

  std::unique_ptr<MembershipView> view_;
};

}  // namespace ucc_safe
