// Creates a group: rendezvous, failure detector, choice of engines.
#pragma once

#include "engines/factory.h"
#include "runtime/group.h"

namespace ucc_safe {

struct GroupOptions {
  std::shared_ptr<Store> store;
  GroupInfo group_info;
  Seconds timeout{};
  bool is_world = false;
  int world_size = 1;

  // The job to join, and the job rank of each group rank. Without a job, the group starts one.
  std::shared_ptr<Job> job;
  std::vector<int> job_ranks;
  std::vector<DeviceEngine> device_engines;  // used only when starting a job

  // Its job is not that of the process's default group, whose rank stays in logs and reports.
  bool is_side = false;
  std::optional<int> process_rank{};  // for logs and reports, if not its global rank in this group
  // Ends the creation. See Group::watch_for_end().
  std::function<bool()> is_cancelled = [] { return false; };
};

// What a cancelled creation throws.
Error cancellation(const GroupInfo& group_info);

// The engines to try. Only a higher layer knows Gloo.
using EngineList = std::function<std::vector<EngineFactory>(const Settings&)>;

// Collective over the group's ranks. A group of one uses neither the store nor the network.
std::shared_ptr<Group> build_group(GroupOptions group_options, const EngineList& engines);

}  // namespace ucc_safe
