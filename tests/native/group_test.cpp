// Groups whose ranks are threads, so that a sanitizer sees all of them:
// group_test [the paths of libucs, libuct, libucp and libucc].

#include "check.h"
#include "engines/shm/shm_engine.h"
#include "engines/ucc/ucc_engine.h"
#include "runtime/group_builder.h"
#include "runtime/progress.h"

namespace ucc_safe {
namespace {

constexpr int kRanks = 3;
const CancelCheck kNeverCancel = [] {};

class MemoryStore final : public Store {
 public:
  void put(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
  }
  std::optional<std::string> peek(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }
  std::int64_t add(const std::string& counter, std::int64_t amount) override {
    const std::scoped_lock lock(mutex_);
    return counters_[counter] += amount;
  }
  void erase(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    values_.erase(key);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
  std::map<std::string, std::int64_t> counters_;
};

struct Floats final : Call {
  Floats(CallKind kind, std::size_t count, float value, int peer = kAnyPeer)
      : values(count, value) {
    signature.kind = kind;
    signature.count = count;
    timeout = 60s;
    envelope = {peer, 0, std::as_writable_bytes(std::span(values))};
  }
  Task run(Guard& guard) override {
    const Op op{signature, {}, {envelope.data}, sizeof(float), 0, {}, 1};
    co_await guard.run(op);
  }
  bool holds(float value) const {
    return done() && !failure() && std::cmp_equal(std::ranges::count(values, value), values.size());
  }

  std::vector<float> values;
};

void exercise(Group& group) {
  const int rank = group.group_info().rank;
  const int before = (rank + kRanks - 1) % kRanks;
  for (std::size_t count = 1; count < 1'000'000; count = count * 3 + 1) {
    const auto unawaited = std::make_shared<Floats>(CallKind::AllReduce, count, 1);
    const auto awaited = std::make_shared<Floats>(CallKind::AllReduce, count, rank);
    const auto send = std::make_shared<Floats>(CallKind::Send, count, rank, (rank + 1) % kRanks);
    const auto recv = std::make_shared<Floats>(CallKind::Recv, count, -1);
    group.submit(unawaited);
    group.submit(send);
    std::jthread other([&] { group.run(recv, kNeverCancel); });
    CHECK(eventually([&] { return unawaited->done(); }));
    group.run(awaited, kNeverCancel);
    group.wait(*send, kForever, kNeverCancel);
    other.join();
    CHECK(unawaited->holds(kRanks) && awaited->holds(kRanks * (kRanks - 1) / 2));
    CHECK(send->holds(rank) && recv->holds(before) && recv->envelope.peer == before);
  }
}

void expect_failure(Group& group, std::size_t count, Failure::Kind kind) {
  const auto call = std::make_shared<Floats>(CallKind::AllReduce, count, 1);
  group.run(call, kNeverCancel);
  CHECK(call->failure() && call->failure()->kind == kind &&
        call->failure()->ranks == std::vector{1});
}

// Rank 2 has already left the group cleanly when the engine of rank 0 fails.
void test_blame_for_engine_error(Group& world) {
  const GroupInfo& group_info = world.group_info();
  GroupMembership membership(world.job(), world.id() + 1, group_info, world.job_ranks(), kForever);
  world.run(std::make_shared<Floats>(CallKind::AllReduce, 1, 1), kNeverCancel);
  if (group_info.rank == 2) {
    membership.announce_leave({0, false, {}, true});
  }
  if (group_info.rank != 0) {
    return;
  }
  CHECK(eventually([&] { return membership.is_absent(2); }));
  for (const auto& [kind, culprit] : {std::pair{CallKind::AllReduce, 2}, {CallKind::Recv, 0}}) {
    Floats call(kind, 1, 1, 1);
    Watchdog watchdog(group_info, &membership);
    watchdog.note_engine_error("the card is gone");
    std::optional<Failure> failure;
    CHECK(eventually([&] { return (failure = watchdog.inspect({&call})).has_value(); }));
    CHECK(failure && failure->ranks == std::vector{culprit} &&
          failure->message.ends_with("the card is gone"));
  }
}

void test_engine(const EngineFactory& factory) {
  const EngineList engines = [&](const Settings&) { return std::vector{factory}; };
  std::array<std::shared_ptr<Store>, 4> stores;
  std::ranges::generate(stores, [] { return std::make_shared<MemoryStore>(); });
  const std::vector<int> everyone{0, 1, 2};
  const auto rank_main = [&](int rank) {
    std::vector<std::shared_ptr<Group>> groups;
    for (const auto& store : stores) {
      const auto job = groups.empty() ? nullptr : groups[0]->job();
      groups.push_back(build_group(
          {store, {"test", rank, everyone}, 60s, !job, kRanks, job, everyone, {}}, engines));
    }
    {
      const std::jthread beside([&] { exercise(*groups[1]); });
      exercise(*groups[0]);
    }
    expect_failure(*groups[2], rank == 1 ? 5 : 4, Failure::Kind::Mismatch);
    if (rank == 1) {
      groups[3]->abort("");
    }
    expect_failure(*groups[3], 100'000, Failure::Kind::Aborted);
    test_blame_for_engine_error(*groups[0]);
    exercise(*groups[0]);
    for (const auto& group : groups) {
      group->close("", kNeverCancel);
    }
  };
  std::vector<std::jthread> ranks;
  for (const int rank : everyone) {
    ranks.emplace_back(rank_main, rank);
  }
}

}  // namespace
}  // namespace ucc_safe

int main(int argc, char** argv) {
  using namespace ucc_safe;
  setenv("UCC_SAFE_CRASH_HANDLERS", "0", 1);  // a sanitizer has its own
  test_engine({"shm", "shm", make_shm_engine});
  if (argc > 1) {
    locate_ucc({argv + 1, argv + argc});
    test_engine({"ucc", "ucc", make_ucc_engine});
  }
  Progress::instance().stop_draining();
}
