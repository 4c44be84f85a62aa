#include "engines/factory.h"

#include "common/log.h"
#include "engines/self_test.h"
#include "engines/shm/layout.h"

namespace ucc_safe {
namespace {

void test(EngineResult& result, const EngineSetup& setup) {
  if (result.engine == nullptr) {
    return;
  }
  GroupInfo reached = setup.group_info;
  if (!result.nodes.empty()) {
    const auto [node, local_rank] = find_node(result.nodes, setup.group_info.rank);
    reached.rank = local_rank;
    reached.ranks = pick(setup.group_info.ranks, node);
  }
  try {
    self_test(*result.engine, reached, setup.store_client.cancel_check());
  } catch (...) {
    if (result.engine->traits().remote_access) {
      leak(std::move(result.engine));
    }
    throw;
  }
}

EngineResult make_and_test(const EngineFactory& factory, const EngineSetup& setup) {
  EngineResult result;
  setup.vote.run([&] {
    EngineResult made = factory.make(setup);
    if (made.engine != nullptr || !made.nodes.empty()) {
      test(made, setup);
      setup.vote.agree();
    }
    result = std::move(made);
  });
  return result;
}

// A lost rank may have made the others decline. If so, the CancelCheck throws the better error.
void await_loss(const EngineSetup& setup) {
  const auto is_connected = [&] { return setup.job.view().detector().connected(); };
  setup.store_client.await_diagnosis();
  if (!is_connected()) {  // a link that is reset is dialled again for seconds
    setup.store_client.wait_until(is_connected, 5s);
    setup.store_client.await_diagnosis();
  }
}

}  // namespace

Nodes group_by_host(const EngineSetup& setup) {
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::size_t> host_index;
  Nodes hosts;
  for (int rank = 0; rank < setup.group_info.size(); ++rank) {
    const Host& host = setup.job.member(setup.members[rank]).host;
    const auto [entry, is_new] =
        host_index.try_emplace({host.id, host.process_namespace}, hosts.size());
    if (is_new || hosts[entry->second].size() == shm::Layout::kMaxRanks) {
      entry->second = hosts.size();
      hosts.emplace_back();
    }
    hosts[entry->second].push_back(rank);
  }
  return hosts;
}

Topology choose_topology(const std::vector<EngineFactory>& factories, const EngineSetup& setup,
                         Job& job, bool starts_job) {
  Topology topology;
  topology.hosts = group_by_host(setup);
  std::vector<int> culprits;
  std::vector<std::string> lines;
  std::map<std::string, Job::Refusal> refusals;
  std::string label;
  for (const EngineFactory& factory : factories) {
    if (const auto reason = job.cached_refusal(factory.label, setup.members)) {
      topology.declined[factory.label] = *reason;
      continue;
    }
    try {
      EngineResult result = make_and_test(factory, setup);
      if (!result.nodes.empty()) {
        topology.intra_node = {factory.name, std::move(result.engine)};
        topology.nodes = std::move(result.nodes);
      } else if (result.engine != nullptr) {
        topology.inter_node = {factory.name, std::move(result.engine)};
        label = factory.label;
        break;
      }
    } catch (const Declined& declined) {
      topology.declined[factory.label] = declined.what();
      lines.push_back(cat(factory.label, " was declined by ", declined.what()));
      std::ranges::copy(pick(setup.group_info.ranks, declined.members),
                        std::back_inserter(culprits));
      refusals[factory.label] = {pick(setup.members, declined.members), declined.what()};
    }
  }

  if (topology.inter_node.engine == nullptr) {
    await_loss(setup);
    std::string cause = cat("no engine in UCC_SAFE_ENGINES=", join(job.settings().engines, ","),
                            " reaches all its ranks");
    for (const auto& [engine, reason] : topology.declined) {
      cause += cat("\n  ", engine, " was declined by ", reason);
    }
    if (!topology.intra_node.name.empty() || topology.declined.empty()) {
      cause += "\n  shm serves only ranks that share memory; add ucc or gloo";
    }
    throw Error(setup.store_client.failure(sorted_unique(culprits), cause));
  }
  // Record refusals only now that an engine works, which rules out a lost rank as their cause. Do
  // not record them in a shrink: it can fail on only some survivors, which would then skip
  // different engines.
  if (starts_job) {
    for (auto& [engine, refusal] : refusals) {
      job.cache_refusal(engine, std::move(refusal));
    }
  }
  if (auto earlier = topology.declined.extract(topology.inter_node.name)) {
    topology.declined[topology.inter_node.name + " on all devices"] = earlier.mapped();
  }
  const std::string outcome =
      cat("using ", topology.nodes.empty() ? "" : topology.intra_node.name + " and ", label);
  if (!lines.empty() && setup.group_info.rank == 0 && job.is_first_warning(join(lines, "; "))) {
    log(Level::Warning, cat(outcome, ", because ", join(lines, "; ")));
  }
  log(Level::Info, cat("group \"", setup.group_info.name, "\" is ", outcome));
  return topology;
}

}  // namespace ucc_safe
