// Which engines serve a group, and how its members agree on them.
#pragma once

#include <map>

#include "bootstrap/job.h"
#include "bootstrap/vote.h"
#include "engines/engine.h"

namespace ucc_safe {

// Sets of members that share memory, each in the order of ranks.
using Nodes = std::vector<std::vector<int>>;

struct Topology {
  struct NamedEngine {
    std::string name;
    std::unique_ptr<Engine> engine;
  };

  NamedEngine inter_node;  // reaches all members
  NamedEngine intra_node;  // reaches this rank's island; has no engine if the rank is alone there
  Nodes nodes;             // empty unless the route has two levels
  std::map<std::string, std::string> declined;
  Drainables drainables;  // engines of devices
};

// What an engine is made from. Every member makes it at the same time.
struct EngineSetup {
  Vote& vote;
  StoreClient& store_client;
  const GroupInfo& group_info;
  GroupId group;
  const Job& job;
  const std::vector<int>& members;  // in the job
};

// With neither an engine nor islands, the candidate does not apply. All members give the same
// islands.
struct EngineResult {
  std::unique_ptr<Engine> engine;
  Nodes nodes;  // if it reaches only this rank's island
};

struct EngineFactory {
  std::string name;   // of the engine
  std::string label;  // of this way to set it up
  // Its last step is a vote, so that the test starts when all members are ready. Throws Declined
  // from a vote, or any other std::exception to decline.
  std::function<EngineResult(const EngineSetup&)> make;
};

// Tries the candidates in order, until one reaches everyone and has passed its test on all members.
// `starts_job` lets later groups skip what fails here. Throws a BootstrapError if none is left.
Topology choose_topology(const std::vector<EngineFactory>& factories, const EngineSetup& setup,
                         Job& job, bool starts_job);

// The island of `rank`, and its place there.
std::pair<const std::vector<int>&, int> find_node(const Nodes& nodes, int rank);

}  // namespace ucc_safe
