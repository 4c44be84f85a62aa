// Which engines serve a group, and how its members agree on them.
#pragma once

#include <map>

#include "bootstrap/job.h"
#include "bootstrap/vote.h"
#include "engines/engine.h"

namespace ucc_safe {

// Sets of members that share memory, each in the order of ranks.
using Islands = std::vector<std::vector<int>>;

struct Route {
  struct Leg {
    std::string name;
    std::unique_ptr<Engine> engine;
  };

  Leg wide;         // reaches all members
  Leg near;         // reaches this rank's island; has no engine if the rank is alone there
  Islands islands;  // empty unless the route has two levels
  std::map<std::string, std::string> declined;
  Lingerers lingerers;  // engines of devices
};

// What an engine is made from. Every member makes it at the same time.
struct EngineSetup {
  Vote& vote;
  Meeting& meeting;
  const Party& party;
  GroupId group;
  const Job& job;
  const std::vector<int>& members;  // in the job
};

// With neither an engine nor islands, the candidate does not apply. All members give the same
// islands.
struct Offer {
  std::unique_ptr<Engine> engine;
  Islands islands;  // if it reaches only this rank's island
};

struct Candidate {
  std::string name;   // of the engine
  std::string label;  // of this way to set it up
  // Its last step is a vote, so that the test starts when all members are ready. Throws Declined
  // from a vote, or any other std::exception to decline.
  std::function<Offer(const EngineSetup&)> make;
};

// Tries the candidates in order, until one reaches everyone and has passed its test on all members.
// `starts_job` lets later groups skip what fails here. Throws a BootstrapError if none is left.
Route choose_route(const std::vector<Candidate>& candidates, const EngineSetup& setup, Job& job,
                   bool starts_job);

// The island of `rank`, and its place there.
std::pair<const std::vector<int>&, int> find_island(const Islands& islands, int rank);

}  // namespace ucc_safe
