#include "backend/device/lane.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "backend/device/transfer.h"
#include "backend/python.h"
#include "backend/torch_store.h"
#include "base/census.h"
#include "engines/factory.h"
#include "engines/ucc/ucc_engine.h"

namespace ucc_safe {
namespace {

constexpr std::string_view kUcc = "ucc";
constexpr Seconds kPatienceAtClose = 5s;
constexpr Seconds kPatienceWithDelegate = 2s;

void wait_until(const std::function<bool()>& done, Seconds limit, const Watch& watch) {
  for (Stopwatch waited; !done() && waited.elapsed() < limit;) {
    std::this_thread::sleep_for(1ms);
    watch();
  }
}

}  // namespace

std::shared_ptr<Lane> Lane::open(std::shared_ptr<Group> group, c10::Device device,
                                 const StorePtr& store) {
  auto lane = std::make_shared<Lane>(std::move(group), device, store);
  per_process<Census<Lane>>().add(lane);
  return lane;
}

void Lane::close_all(const Watch& watch) {
  for (const auto& lane : per_process<Census<Lane>>().newest_first()) {
    lane->close(watch);
  }
}

Lane::Lane(std::shared_ptr<Group> group, c10::Device device, const StorePtr& store)
    : group_(std::move(group)),
      device_(device),
      collective_stream_(pooled_stream(device, true)),
      message_stream_(pooled_stream(device, true)),
      copier_(Attendant::copier(device)),
      launcher_(Launcher::of(device)) {
  const std::shared_ptr<Job> job = group_->job();
  if (!job || !store) {
    return;
  }
  may_stage_ = names_cpu_engine(job->settings());
  checks_ = job->settings().checks;
  nominate(*job);
  if (nominees_.empty()) {
    return;
  }
  way_ = Way::Open;
  store_ = std::make_shared<TorchStore>(c10::make_intrusive<c10d::PrefixStore>("device", store));
  for (const Nominee& nominee : nominees_) {
    if (nominee.name != kUcc && !nominee.refusal) {
      make_delegate(nominee.name, *job);
    }
  }
}

// Members have told each other what they have when the job began.
void Lane::nominate(const Job& job) {
  const std::string type = c10::DeviceTypeName(device_.type(), true);
  for (const std::string& name : job.settings().engines) {
    std::vector<std::string> reasons;
    bool is_for_this_type = false;
    for (const int member : group_->members()) {
      const auto& engines = job.device_engines_of(member);
      const auto found = std::ranges::find_if(engines, [&](const DeviceEngine& engine) {
        return engine.device_type == type && engine.name == name;
      });
      is_for_this_type |= found != engines.end();
      reasons.push_back(found != engines.end() ? found->missing : cat("its torch has no ", type));
    }
    if (is_for_this_type) {
      nominees_.push_back({name, Election::refusal_among(group_->party(), reasons)});
      nobody_has_ucc_ |= name == kUcc && !contains(reasons, "");
    }
  }
}

void Lane::make_delegate(const std::string& name, const Job& job) try {
  const Party& party = group_->party();
  const auto sealed = c10::make_intrusive<SealedStore>(store_, group_->id(), name);
  auto [backend, identity] = python::make_delegate(sealed, party.rank, party.size(), device_);
  identity_ = mix(checksum(identity), job.member(job.self()).host.id);
  delegate_ = std::make_shared<DeviceDelegate>(name, std::move(backend), sealed);
  flights_ = Flights::watch(group_, device_, delegate_);
} catch (const EngineError& error) {
  no_delegate_ = error.what();
}

Task Lane::elect(Collectives& collectives, const std::atomic<bool>& has_turn) {
  if (way_ != Way::Open) {
    co_return;
  }
  Way way = Way::Host;
  for (Nominee& nominee : nominees_) {
    const bool is_ucc = nominee.name == kUcc;
    if (nominee.refusal || (is_ucc && way == Way::Delegate)) {
      continue;
    }
    Election election(collectives, group_->party());
    if (is_ucc) {
      co_await try_ucc(election);
    } else {
      co_await try_delegate(election, has_turn);
    }
    nominee.refusal = election.refusal();
    if (!nominee.refusal && way == Way::Host) {
      way = is_ucc ? Way::Ucc : Way::Delegate;
    }
  }
  settle(way);
}

Task Lane::try_ucc(Election& election) {
  const auto made = std::make_shared<std::shared_ptr<Mover>>();
  const Election::Trial trial = [made, group = group_, job = group_->job(), store = store_,
                                 device = device_](const Watch& watch) {
    std::shared_ptr<Mover> tested;
    Meeting meeting(store, group->party(), 30s, [&] {
      watch();
      if (tested) {
        tested->poll_quietly();  // peers may still need this rank's last answers
      }
    });
    Rendezvous rendezvous(meeting, "");
    Vote vote(rendezvous);
    vote.take_part([&] {
      const auto mover = make_ucc_mover(
          {vote, meeting, group->party(), group->id(), *job, group->members()}, device.is_cuda());
      try_out(mover, group->party(), device, watch);
      tested = mover;
      vote.agree();
    });
    rendezvous.finish();
    *made = tested;
  };
  co_await election.hold_trial(device_, trial);
  if (!election.refusal()) {
    mover_ = *made;
    group_->adopt(mover_);
  }
}

Task Lane::try_delegate(Election& election, const std::atomic<bool>& has_turn) {
  co_await election.compare_devices(identity_, no_delegate_);
  if (!election.refusal()) {
    co_await until([&] { return has_turn.load(); });
    const Election::Trial trial = [delegate = delegate_, device = device_](const Watch&) {
      delegate->try_out(device);
    };
    co_await election.hold_trial(device_, trial);
  }
  if (!election.refusal()) {
    delegate_->release_store();
    has_delegate_ = true;
  } else if (flights_) {
    flights_->give_up();
  }
}

void Lane::settle(Way way) {
  store_.reset();
  way_ = way;
  const std::string type = c10::DeviceTypeName(device_.type(), true);
  const std::string outcome =
      way == Way::Delegate ? cat(type, " tensors go through ", delegate_->name())
      : way == Way::Host   ? cat(type, " tensors go through host memory")
                           : cat(type, " collectives go through ucc and messages through ",
                                 has_delegate_ ? delegate_->name() : "host memory");
  std::vector<int> ranks;
  std::vector<std::string> causes;
  for (const auto& [name, refusal] : nominees_) {
    // Most installations of UCC have no plugins for the device, and that is no news.
    if (refusal && (name != kUcc || !nobody_has_ucc_)) {
      ranks = refusal->ranks;
      causes.push_back(cat(name, " was declined by ", refusal->reason));
    }
  }
  const std::string cause = join(causes, "; ");
  if (way == Way::Host && !may_stage_) {
    throw Error(Failure::Kind::Bootstrap, ranks,
                cat(cause, ", and UCC_SAFE_ENGINES names no other engine for these tensors"));
  }
  const Party& party = group_->party();
  const auto job = group_->job();
  if (!cause.empty() && party.rank == 0 && job && job->is_news(cause)) {
    log(Level::Warning, cat(outcome, ", because ", cause));
  }
  log(Level::Info, cat("in group \"", party.name, "\", ", outcome));
}

void Lane::close(const Watch& watch) {
  if (group_->forked() || closed_.exchange(true)) {
    return;
  }
  try {
    wait_until([&] { return unlaunched == 0 || group_->status().failure; }, kPatienceAtClose,
               watch);
    // Each has its timeout.
    wait_until([&] { return !flights_ || flights_->empty(); }, kForever, watch);
  } catch (const Interrupted&) {
    group_->abort();
    if (flights_) {
      flights_->give_up();
    }
    throw;
  }
  if (unlaunched > 0) {
    group_->abort();  // they would find no delegate
  }
  store_.reset();
  if (flights_) {
    has_delegate_ && !group_->status().failure ? flights_->close() : flights_->give_up();
    wait_until([&] { return flights_->ended(); }, kPatienceWithDelegate, watch);
  }
}

std::vector<std::string> Lane::describe(Group::Status& status) const {
  std::vector<std::string> engines = may_stage_ ? status.engines : std::vector<std::string>();
  if (way_ == Way::Open) {
    return engines;
  }
  if (has_delegate_) {
    engines.insert(engines.begin(), delegate_->name());
    status.calls[delegate_->name()] = launches_;
  }
  // UCC may serve the CPU as well, so its entries say which is meant.
  const std::string ucc = cat(kUcc, " on ", c10::DeviceTypeName(device_.type(), true));
  if (way_ == Way::Ucc) {
    std::erase(engines, kUcc);
    engines.emplace(engines.begin(), kUcc);
    status.calls[ucc] = transfers_;
  }
  for (const auto& [name, refusal] : nominees_) {
    if (refusal) {
      status.declined[name == kUcc ? ucc : name] = refusal->reason;
    }
  }
  return engines;
}

}  // namespace ucc_safe
