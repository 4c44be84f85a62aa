#include "engines/self_test.h"

#include <map>

#include "common/doorbell.h"
#include "common/process.h"
#include "engines/network_engine.h"
#include "engines/rounds.h"

namespace ucc_safe {
namespace {

class SelfTestRun : Channel::Receiver {
 public:
  SelfTestRun(Engine& engine, const GroupInfo& group_info)
      : group_info_(group_info), engine_(engine) {
    const int size = group_info.size();
    for (int distance = 1; distance < size; distance += node_ != nullptr ? 1 : distance) {
      parts_[(group_info.rank + distance) % size];
      parts_[(group_info.rank + size - distance) % size];
    }
    const std::size_t bytes = node_ != nullptr ? node_->limits().max_peer_bytes : kMiB;
    const std::size_t words = std::min(bytes, 128 * kKiB / size + 8) / sizeof(std::uint64_t);
    for (auto& [peer, part] : parts_) {
      part.out.assign(words, word(group_info.rank, peer));
      part.in.resize(words);
    }
  }
  virtual ~SelfTestRun() = default;

  Task run() {
    const int self = group_info_.rank;
    co_await exchange(SIZE_MAX);
    if (const auto peers = missing_peers(); !peers.empty()) {
      throw EngineError("it reported success, but delivered wrong data from " + name_ranks(peers));
    }
    co_await exchange(1);  // keeps this rank polling until its peers' sends have completed

    Channel& channel = engine_.channel();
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
  struct Part {
    std::vector<std::uint64_t> out;
    std::vector<std::uint64_t> in;
  };

  static std::uint64_t word(int from, int to) { return pair_digest(from, to, 0) | 1; }

  Task exchange(std::size_t bytes) {
    Step step;
    for (auto& [peer, part] : parts_) {
      step.send(peer, window(std::as_bytes(std::span(part.out)), 0, bytes));
      step.receive(peer, window(std::as_writable_bytes(std::span(part.in)), 0, bytes));
    }
    if (node_ == nullptr) {
      co_await dynamic_cast<NetworkEngine&>(engine_).transfer(step);
      co_return;
    }
    Rounds rounds(*node_, group_info_.rank, group_info_.size());
    rounds.per_peer();
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      rounds.send(step.sends[i].peer, step.sends[i].bytes);
      rounds.expect(step.receives[i].peer, step.receives[i].bytes);
    }
    co_await rounds.run();
  }

  std::vector<int> missing_peers() const {
    std::vector<int> peers;
    for (const auto& [peer, part] : parts_) {
      if (std::ranges::count(part.in, word(peer, group_info_.rank)) != std::ssize(part.in)) {
        peers.push_back(group_info_.ranks[peer]);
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
  Engine& engine_;
  NodeEngine* const node_ = dynamic_cast<NodeEngine*>(&engine_);
  std::map<int, Part> parts_;  // by peer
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
