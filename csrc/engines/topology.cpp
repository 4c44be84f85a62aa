#include "engines/topology.h"

#include "common/log.h"
#include "engines/self_test.h"

namespace ucc_safe {
namespace {

void test(Offer& offer, const EngineSetup& setup) {
  if (offer.engine == nullptr) {
    return;
  }
  Party reached = setup.party;
  if (!offer.islands.empty()) {
    const auto [island, place] = find_island(offer.islands, setup.party.rank);
    reached.rank = place;
    reached.ranks.clear();
    for (const int member : island) {
      reached.ranks.push_back(setup.party.ranks[member]);
    }
  }
  try {
    try_out(*offer.engine, reached, setup.meeting.watch());
  } catch (...) {
    if (offer.engine->traits().exposes) {
      leak(std::move(offer.engine));
    }
    throw;
  }
}

Offer make_and_test(const Candidate& candidate, const EngineSetup& setup) {
  Offer offer;
  setup.vote.take_part([&] {
    Offer made = candidate.make(setup);
    if (made.engine != nullptr || !made.islands.empty()) {
      test(made, setup);
      setup.vote.agree();
    }
    offer = std::move(made);
  });
  return offer;
}

std::vector<int> pick(const std::vector<int>& values, const std::vector<int>& indices) {
  std::vector<int> picked(indices.size());
  std::ranges::transform(indices, picked.begin(), [&](int index) { return values[index]; });
  return picked;
}

}  // namespace

Route choose_route(const std::vector<Candidate>& candidates, const EngineSetup& setup, Job& job,
                   bool starts_job) {
  Route route;
  std::vector<int> culprits;
  std::vector<std::string> lines;
  std::map<std::string, Job::Refusal> refusals;
  std::string label;
  for (const Candidate& candidate : candidates) {
    if (const auto reason = job.recall(candidate.label, setup.members)) {
      route.declined[candidate.label] = *reason;
      continue;
    }
    try {
      Offer offer = make_and_test(candidate, setup);
      if (!offer.islands.empty()) {
        route.near = {candidate.name, std::move(offer.engine)};
        route.islands = std::move(offer.islands);
      } else if (offer.engine != nullptr) {
        route.wide = {candidate.name, std::move(offer.engine)};
        label = candidate.label;
        break;
      }
    } catch (const Declined& declined) {
      route.declined[candidate.label] = declined.what();
      lines.push_back(cat(candidate.label, " was declined by ", declined.what()));
      std::ranges::copy(pick(setup.party.ranks, declined.members), std::back_inserter(culprits));
      refusals[candidate.label] = {pick(setup.members, declined.members), declined.what()};
    }
  }

  if (route.wide.engine == nullptr) {
    setup.meeting.await_diagnosis();  // a rank that died may have made the others decline
    std::ranges::sort(culprits);
    culprits.erase(std::ranges::unique(culprits).begin(), culprits.end());
    std::string cause = cat("no engine in UCC_SAFE_ENGINES=", join(job.settings().engines, ","),
                            " reaches all its ranks");
    for (const auto& [engine, reason] : route.declined) {
      cause += cat("\n  ", engine, " was declined by ", reason);
    }
    if (!route.near.name.empty() || route.declined.empty()) {
      cause += "\n  shm serves only ranks that share memory; add ucc or gloo";
    }
    throw Error(setup.meeting.failure(culprits, cause));
  }
  // Only now is it certain that no loss caused them. Not in a shrink, which can fail on some
  // survivors alone, and leave them to skip different engines.
  if (starts_job) {
    for (auto& [engine, refusal] : refusals) {
      job.remember(engine, std::move(refusal));
    }
  }
  if (auto earlier = route.declined.extract(route.wide.name)) {
    route.declined[route.wide.name + " on all devices"] = earlier.mapped();
  }
  const std::string outcome =
      cat("using ", route.islands.empty() ? "" : route.near.name + " and ", label);
  if (!lines.empty() && setup.party.rank == 0 && job.is_news(join(lines, "; "))) {
    log(Level::Warning, cat(outcome, ", because ", join(lines, "; ")));
  }
  log(Level::Info, cat("group \"", setup.party.name, "\" is ", outcome));
  return route;
}

std::pair<const std::vector<int>&, int> find_island(const Islands& islands, int rank) {
  const auto& island =
      *std::ranges::find_if(islands, [&](auto& one) { return contains(one, rank); });
  return {island, static_cast<int>(std::ranges::find(island, rank) - island.begin())};
}

}  // namespace ucc_safe
