#include "engines/self_test.h"

#include "common/doorbell.h"
#include "common/process.h"
#include "engines/rounds.h"

namespace ucc_safe {
namespace {

class SelfTestRun : Channel::Receiver {
 public:
  SelfTestRun(Engine& engine, const GroupInfo& group_info)
      : group_info_(group_info),
        rounds_(engine, group_info.rank, group_info.size()),
        words_(std::min(rounds_.traits().max_peer_bytes / sizeof(std::uint64_t),
                        128 * kKiB / group_info.size() / sizeof(std::uint64_t) + 1)),
        out_(words_ * group_info.size()),
        in_(words_ * group_info.size()) {}
  virtual ~SelfTestRun() = default;

  Task run() {
    const int self = group_info_.rank;
    rounds_.per_peer();
    for (int member = 0; member < group_info_.size(); ++member) {
      std::ranges::fill(part(out_, member), word(self, member));
      rounds_.send(member, std::as_bytes(part(out_, member)));
      rounds_.expect(member, std::as_writable_bytes(part(in_, member)));
    }
    co_await rounds_.run();
    if (const auto peers = missing_peers(); !peers.empty()) {
      throw EngineError("it reported success, but delivered wrong data from " + name_ranks(peers));
    }
    co_await rounds_.engine().commit();

    Channel& channel = rounds_.engine().channel();
    const int next = (self + 1) % group_info_.size();
    const std::uint64_t message = word(self, next);
    co_await until([&] { return channel.try_send(next, bytes_of(message), {}); });
    co_await until([&] {
      channel.poll(*this);
      return got_message_ && channel.unflushed(next) == 0;
    });
  }

  std::string describe_timeout() {
    const auto peers = missing_peers();
    return peers.empty() ? "the test did not end" : "no data came from " + name_ranks(peers);
  }

 private:
  static std::uint64_t word(int from, int to) { return pair_digest(from, to, 0) | 1; }

  std::span<std::uint64_t> part(std::vector<std::uint64_t>& whole, int member) const {
    return std::span(whole).subspan(words_ * member, words_);
  }

  std::vector<int> missing_peers() {
    std::vector<int> peers;
    for (int member = 0; member < group_info_.size(); ++member) {
      const auto correct = std::ranges::count(part(in_, member), word(member, group_info_.rank));
      if (member != group_info_.rank && std::cmp_not_equal(correct, words_)) {
        peers.push_back(group_info_.ranks[member]);
      }
    }
    return peers;
  }

  void on_frame(int peer, ConstBytes frame) override {
    const std::uint64_t expected = word(peer, group_info_.rank);
    if (!std::ranges::equal(frame, bytes_of(expected))) {
      throw EngineError(cat("it delivered a wrong message from rank ", group_info_.ranks[peer]));
    }
    got_message_ = true;
  }

  const GroupInfo group_info_;
  Rounds rounds_;
  const std::size_t words_;  // per peer
  std::vector<std::uint64_t> out_;
  std::vector<std::uint64_t> in_;
  bool got_message_ = false;
};

}  // namespace

void self_test(Engine& engine, const GroupInfo& group_info, const CancelCheck& cancel_check) {
  const Seconds limit = 5s + 20ms * (group_info.size() / 50 * 50);
  const auto test = std::make_shared<SelfTestRun>(engine, group_info);
  try {
    Task task = test->run();
    Backoff backoff(Backoff::Role::Caller);
    Stopwatch waited;
    for (Seconds next_check = kCancelCheckInterval; !task.done();) {
      task.step() ? backoff.reset() : backoff.pause(engine.traits().notifies);
      if (const Seconds elapsed = waited.elapsed(); elapsed > limit) {
        throw SetupTimeout(cat(test->describe_timeout(), " within ", limit.count(), " s",
                               engine.describe_state()));
      } else if (elapsed > next_check) {
        next_check = elapsed + kCancelCheckInterval;
        cancel_check();
      }
    }
  } catch (...) {
    if (engine.traits().remote_access) {
      leak(test);
    }
    throw;
  }
}

}  // namespace ucc_safe
