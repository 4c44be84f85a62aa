// How engines are created, and how the ranks of a group agree on which to use.
#pragma once

#include "bootstrap/job.h"
#include "bootstrap/vote.h"
#include "engines/topology.h"

namespace ucc_safe {

// The arguments of an EngineFactory. All ranks of the group call the factory together.
struct EngineSetup {
  Vote& vote;
  StoreClient& store_client;
  const GroupInfo& group_info;
  GroupId group;
  const Job& job;
  const std::vector<int>& members;  // the job rank of each group rank
};

// If both fields are empty, the factory does not apply to this group. All ranks return the same
// `nodes`.
struct EngineResult {
  std::unique_ptr<Engine> engine;
  Nodes nodes;  // set if the engine reaches only this rank's node
};

struct EngineFactory {
  std::string name;   // of the engine
  std::string label;  // of this configuration of it
  // Must end with a vote, so that the self-test starts when all ranks are ready. A vote throws
  // Declined if another rank declined. To decline, throw any other std::exception.
  std::function<EngineResult(const EngineSetup&)> make;
};

// The ranks of each host or container. Only attaching proves that they share memory.
Nodes group_by_host(const EngineSetup& setup);

// Tries the factories in order, until an engine reaches all ranks and passes its self-test on all.
// Throws a BootstrapError if none does. With `starts_job`, later groups skip those that fail here.
Topology choose_topology(const std::vector<EngineFactory>& factories, const EngineSetup& setup,
                         Job& job, bool starts_job);

}  // namespace ucc_safe
