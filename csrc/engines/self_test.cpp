#include "engines/self_test.h"

#include "common/doorbell.h"
#include "common/process.h"
#include "engines/rounds.h"

namespace ucc_safe {
namespace {

class Trial : Channel::Receiver {
 public:
  Trial(Engine& engine, const Party& party)
      : party_(party),
        rounds_(engine, party.rank, party.size()),
        words_(std::min(rounds_.traits().cell, 128 * kKiB / party.size()) / sizeof(std::uint64_t) +
               1),
        out_(words_ * party.size()),
        in_(words_ * party.size()) {
    words_ = std::min(words_, rounds_.traits().cell / sizeof(std::uint64_t));
  }
  virtual ~Trial() = default;

  Task run() {
    const int self = party_.rank;
    rounds_.personal();
    for (int member = 0; member < party_.size(); ++member) {
      std::ranges::fill(part(out_, member), word(self, member));
      rounds_.send(member, std::as_bytes(part(out_, member)));
      rounds_.expect(member, std::as_writable_bytes(part(in_, member)));
    }
    co_await rounds_.run();
    if (const auto peers = unheard(); !peers.empty()) {
      throw EngineError("it reported success, but delivered wrong data from " + name_ranks(peers));
    }
    co_await rounds_.engine().confirm();

    Channel& channel = rounds_.engine().channel();
    const int next = (self + 1) % party_.size();
    const std::uint64_t greeting = word(self, next);
    co_await until([&] { return channel.try_send(next, bytes_of(greeting), {}); });
    co_await until([&] {
      channel.poll(*this);
      return greeted_ && channel.unflushed(next) == 0;
    });
  }

  std::string what_is_missing() {
    const auto peers = unheard();
    return peers.empty() ? "the test did not end" : "no data came from " + name_ranks(peers);
  }

 private:
  static std::uint64_t word(int from, int to) { return pair_digest(from, to, 0) | 1; }

  std::span<std::uint64_t> part(std::vector<std::uint64_t>& whole, int member) const {
    return std::span(whole).subspan(words_ * member, words_);
  }

  std::vector<int> unheard() {
    std::vector<int> peers;
    for (int member = 0; member < party_.size(); ++member) {
      const auto right = std::ranges::count(part(in_, member), word(member, party_.rank));
      if (member != party_.rank && std::cmp_not_equal(right, words_)) {
        peers.push_back(party_.ranks[member]);
      }
    }
    return peers;
  }

  void on_frame(int peer, ConstBytes frame) override {
    const std::uint64_t due = word(peer, party_.rank);
    if (!std::ranges::equal(frame, bytes_of(due))) {
      throw EngineError(cat("it delivered a wrong message from rank ", party_.ranks[peer]));
    }
    greeted_ = true;
  }

  const Party party_;
  Rounds rounds_;
  std::size_t words_;
  std::vector<std::uint64_t> out_;
  std::vector<std::uint64_t> in_;
  bool greeted_ = false;
};

}  // namespace

void try_out(Engine& engine, const Party& party, const Watch& watch) {
  const Seconds limit = 5s + 20ms * (party.size() / 50 * 50);
  const auto trial = std::make_shared<Trial>(engine, party);
  try {
    Task task = trial->run();
    Backoff backoff(Backoff::Role::Caller);
    Stopwatch waited;
    for (Seconds next_watch = kWatchInterval; !task.done();) {
      task.step() ? backoff.reset() : backoff.pause(engine.traits().rings);
      if (const Seconds elapsed = waited.elapsed(); elapsed > limit) {
        throw TrialTimeout(
            cat(trial->what_is_missing(), " within ", limit.count(), " s", engine.circumstances()));
      } else if (elapsed > next_watch) {
        next_watch = elapsed + kWatchInterval;
        watch();
      }
    }
  } catch (...) {
    if (engine.traits().exposes) {
      leak(trial);
    }
    throw;
  }
}

}  // namespace ucc_safe
