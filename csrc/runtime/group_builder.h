// Making a group.
#pragma once

#include "diagnostics/crash.h"
#include "engines/factory.h"
#include "runtime/group.h"

namespace ucc_safe {

struct GroupOptions {
  std::shared_ptr<Store> store;
  GroupInfo group_info;
  Seconds timeout{};
  bool is_world = false;
  int world_size = 1;

  // The job to join and the party's numbers in it. Without one, the group starts its own.
  std::shared_ptr<Job> job;
  std::vector<int> members;
  std::vector<DeviceEngine> device_engines;  // for a job of its own
};

// What the core needs from the layers that know Python and the engines.
struct HostCallbacks {
  CancelCheck cancel_check;
  std::function<std::string()> python_stacks;
  StackDumper dump_stacks = nullptr;
  std::function<std::vector<EngineFactory>(const Settings&)> factories;
  std::function<std::unique_ptr<Engine>()> make_local_engine;
  std::function<void()> start_threads = [] {};  // the long-lived ones
};

// All members call it together. A group of one touches neither the store nor the network.
std::shared_ptr<Group> build_group(GroupOptions group_options, const HostCallbacks& host);

}  // namespace ucc_safe
