#include "backend/device/lane.h"

#include "backend/python.h"
#include "backend/torch_store.h"
#include "core/doorbell.h"
#include "engines/factory.h"

namespace ucc_safe {
namespace {

constexpr Seconds kPatienceAtClose = 5s;
constexpr Seconds kPatienceWithDelegate = 2s;

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Lane>> lanes;
};

void wait_until(const std::function<bool()>& done, Seconds limit, const Watch& watch) {
  for (Stopwatch waited; !done() && waited.elapsed() < limit;) {
    std::this_thread::sleep_for(1ms);
    watch();
  }
}

}  // namespace

struct Lane::Ballot {
  // A member that merely waited in vain is quoted only if nobody knows better.
  enum class Kind : std::uint8_t { Yes, WaitedInVain, No };

  void decline(Kind how, std::string_view why) {
    kind = how;
    why.copy(text.data(), text.size());
  }
  std::string_view reason() const { return {text.data(), std::ranges::find(text, '\0')}; }

  std::uint64_t identity = 0;
  Kind kind = Kind::Yes;
  std::array<char, 247> text{};
};

std::shared_ptr<Lane> Lane::open(std::shared_ptr<Group> group, c10::Device device,
                                 const c10::intrusive_ptr<c10d::Store>& store) {
  auto lane = std::make_shared<Lane>(std::move(group), device, store);
  auto& registry = per_process<Registry>();
  const std::scoped_lock lock(registry.mutex);
  std::erase_if(registry.lanes, [](const auto& entry) { return entry.expired(); });
  registry.lanes.push_back(lane);
  return lane;
}

void Lane::close_all(const Watch& watch) {
  auto& registry = per_process<Registry>();
  std::unique_lock lock(registry.mutex);
  const std::vector<std::weak_ptr<Lane>> lanes(registry.lanes.rbegin(), registry.lanes.rend());
  lock.unlock();
  for (const auto& entry : lanes) {
    if (const auto lane = entry.lock()) {
      lane->close(watch);
    }
  }
}

Lane::Lane(std::shared_ptr<Group> group, c10::Device device,
           const c10::intrusive_ptr<c10d::Store>& store)
    : group_(std::move(group)),
      device_(device),
      collective_stream_(pooled_stream(device, true)),
      message_stream_(pooled_stream(device, true)),
      copier_(Attendant::copier(device)),
      launcher_(Attendant::launcher(device)) {
  const std::shared_ptr<Job> job = group_->job();
  if (!job || !store) {
    return;
  }
  may_stage_ = names_cpu_engine(job->settings());
  delegate_name_ = python::delegate_name(device);
  if (!contains(job->settings().engines, delegate_name_)) {
    return;
  }
  verdict_ = Verdict::Open;
  try {
    const Party& party = group_->party();
    const auto sealed = c10::make_intrusive<SealedStore>(std::make_shared<TorchStore>(store),
                                                         group_->id(), delegate_name_);
    auto [backend, identity] = python::make_delegate(sealed, party.rank, party.size(), device);
    identity_ = mix(checksum(identity), job->member(job->self()).host.id);
    delegate_ = std::make_shared<DeviceDelegate>(delegate_name_, std::move(backend), sealed);
    flights_ = Flights::watch(group_, device, delegate_);
  } catch (const EngineError& error) {
    unavailable_ = error.what();
  }
}

Task Lane::elect(Collectives& collectives, const std::atomic<bool>& has_turn) {
  if (verdict_ != Verdict::Open) {
    co_return;
  }
  Ballot own;
  std::vector<Ballot> all(group_->party().size());
  own.identity = identity_;
  if (!delegate_) {
    own.decline(Ballot::Kind::No, unavailable_);
  }
  co_await vote(collectives, own, all);
  std::map<std::uint64_t, int> users;
  for (int member = 0; member < std::ssize(all); ++member) {
    const auto [first, is_new] = users.emplace(all[member].identity, member);
    if (!is_new && all[member].kind == Ballot::Kind::Yes) {
      all[member].decline(Ballot::Kind::No, cat("it shares its device with rank ",
                                                group_->party().ranks[first->second]));
    }
  }
  if (decline_if_any(all)) {
    co_return;
  }
  co_await until([&] { return has_turn.load(); });
  co_await vote(collectives, own, all);  // so that all start the test's clock together
  co_await try_delegate(own);
  co_await vote(collectives, own, all);
  if (!decline_if_any(all)) {
    delegate_->release_store();
    verdict_ = Verdict::Elected;
    log(Level::Info,
        cat("group \"", group_->party().name, "\" is using ", delegate_name_, " on ", device_));
  }
}

Task Lane::vote(Collectives& collectives, const Ballot& own, std::vector<Ballot>& all) {
  Op op;
  op.signature.kind = CallKind::AllGather;
  op.signature.count = sizeof own;
  op.signature.dtype = DtypeName("ballot bytes");
  op.in.push_back(bytes_of(own));
  for (Ballot& ballot : all) {
    op.out.push_back(std::as_writable_bytes(std::span(&ballot, 1)));
  }
  co_await collectives.run(op);
}

// On a thread of its own, since connecting may block for ever.
Task Lane::try_delegate(Ballot& outcome) {
  struct Trial {
    Ballot ballot;
    std::atomic<bool> over{false};
  };
  const auto trial = std::make_shared<Trial>();
  start_thread("ucc_safe:trial", [trial, delegate = delegate_, device = device_] {
    try {
      dedicate_thread_to(device);
      const c10::StreamGuard guard(pooled_stream(device, true));
      delegate->try_out(device);
    } catch (const std::exception& error) {
      trial->ballot.decline(Ballot::Kind::No, first_line(error));
    }
    trial->over = true;
    Doorbell::own().ring();
  }).detach();

  const Seconds limit = 60s + 100ms * group_->party().size();
  Stopwatch waited;
  co_await until([&] { return trial->over || waited.elapsed() > limit; });
  if (trial->over) {
    outcome = trial->ballot;
  } else {
    outcome.decline(Ballot::Kind::WaitedInVain,
                    cat("its test did not finish within ", limit.count(), " s"));
  }
}

bool Lane::decline_if_any(const std::vector<Ballot>& all) {
  const Ballot& gravest = *std::ranges::max_element(all, {}, &Ballot::kind);
  if (gravest.kind == Ballot::Kind::Yes) {
    return false;
  }
  const Party& party = group_->party();
  std::vector<int> ranks;
  for (int member = 0; member < party.size(); ++member) {
    if (all[member].reason() == gravest.reason()) {
      ranks.push_back(party.ranks[member]);
    }
  }
  declined_ = cat(name_ranks(ranks), ": ", gravest.reason());
  verdict_ = Verdict::Declined;
  if (flights_) {
    flights_->give_up();
  }
  const std::string cause = cat(delegate_name_, " was declined by ", declined_);
  if (!may_stage_) {
    throw Error(Failure::Kind::Bootstrap, ranks,
                cat(cause, ", and UCC_SAFE_ENGINES names no other engine for these tensors"));
  }
  if (const auto job = group_->job(); party.rank == 0 && job && job->is_news(cause)) {
    log(Level::Warning, cat(c10::DeviceTypeName(device_.type(), true),
                            " tensors go through host memory, because ", cause));
  }
  return true;
}

void Lane::close(const Watch& watch) {
  if (!flights_ || group_->forked() || closed_.exchange(true)) {
    return;
  }
  try {
    wait_until([&] { return unlaunched == 0; }, kPatienceAtClose, watch);
    wait_until([&] { return flights_->empty(); }, kForever, watch);  // each has its timeout
  } catch (const Interrupted&) {
    group_->abort();
    flights_->give_up();
    throw;
  }
  if (unlaunched > 0) {
    group_->abort();  // they would find no delegate
  }
  delegates() && !group_->status().failure ? flights_->close() : flights_->give_up();
  wait_until([&] { return flights_->ended(); }, kPatienceWithDelegate, watch);
}

std::vector<std::string> Lane::describe(Group::Status& status) const {
  std::vector<std::string> engines = may_stage_ ? status.engines : std::vector<std::string>();
  if (delegates()) {
    engines.insert(engines.begin(), delegate_name_);
    status.calls[delegate_name_] = launches_;
  } else if (!may_delegate() && !declined_.empty()) {
    status.declined[delegate_name_] = declined_;
  }
  return engines;
}

}  // namespace ucc_safe
