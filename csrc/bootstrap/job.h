// What all groups of one default group share.
#pragma once

#include <map>
#include <mutex>

#include "bootstrap/network.h"
#include "common/settings.h"
#include "membership/membership_view.h"

namespace ucc_safe {

// An engine for a type of device, as far as a process can tell without opening one.
struct DeviceEngine {
  std::string device_type;
  std::string name;
  std::string missing;  // why this process does not have it

  void fields(auto& io) { io(device_type, name, missing); }
};

// A job outlives shrinks. Its members keep the numbers that they had at its start, while global
// ranks change. Any thread may call.
class Job {
 public:
  // What a process brings to the roll call of a new job.
  class JoinRequest {
   public:
    JoinRequest(Settings settings, std::vector<DeviceEngine> device_engines)
        : settings_(std::move(settings)), device_engines_(std::move(device_engines)) {}
    std::string payload() const;

   private:
    friend class Job;
    Settings settings_;
    std::vector<DeviceEngine> device_engines_;
    Listener listener_;
  };

  // Why an engine was given up, and who did.
  struct Refusal {
    std::vector<int> members;
    std::string reason;
  };

  // Compares settings, chooses the network and starts the monitor.
  Job(JoinRequest join_request, Rendezvous& rendezvous, std::function<std::string()> python_stacks);

  std::uint64_t id() const { return id_; }
  int self() const { return self_; }
  const Settings& settings() const { return settings_; }
  const Member& member(int member) const { return members_.at(member); }
  const Interface& interface_of(int member) const { return interfaces_.at(member); }
  const Interface& interface() const { return interface_of(self_); }
  MembershipView& view() const { return *view_; }
  bool has_devices() const { return !device_engines_of(self_).empty(); }
  const std::vector<DeviceEngine>& device_engines_of(int member) const {
    return device_engines_.at(member);
  }

  // The members of the default group, by global rank.
  std::vector<int> world() const;
  void set_world(std::vector<int> members);
  GroupId world_group() const { return world_group_; }
  void set_world_group(GroupId group) { world_group_ = group; }

  // "rank 2 (node7, pid 4411)"
  std::string name(int member, int global_rank) const;
  // The error that a fate causes.
  Failure loss(int member, int global_rank, const PeerState& peer_state, bool first) const;

  // The default group's earliest loss. A rank that left is none.
  std::optional<Failure> first_loss() const;
  // Announces that this rank shrinks the job, and returns why.
  Failure begin_shrink() const;

  // So that a broken card costs its seconds once, and not in every subgroup.
  void remember(const std::string& engine, Refusal refusal);
  std::optional<std::string> recall(const std::string& engine,
                                    const std::vector<int>& members) const;

  // True the first time that this text is given.
  bool is_first_warning(const std::string& warning);

 private:
  Failure leave_failure(int member, int global_rank) const;
  std::optional<Failure> earliest(bool of_leavers) const;

  const Settings settings_;
  const std::uint64_t id_;
  const int self_;
  std::vector<Member> members_;
  std::vector<Interface> interfaces_;
  std::vector<std::vector<DeviceEngine>> device_engines_;

  std::atomic<GroupId> world_group_{0};

  mutable std::mutex mutex_;
  std::vector<int> world_;
  std::map<std::string, Refusal> refusals_;
  std::vector<std::string> warnings_;

  std::unique_ptr<MembershipView> view_;
};

}  // namespace ucc_safe
