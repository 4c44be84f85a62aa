#include "device/engine_vote.h"

#include "common/blocking_pool.h"
#include "common/doorbell.h"
#include "device/streams.h"
#include "engines/self_test.h"

namespace ucc_safe {
namespace {

constexpr Seconds kVoteInterval = 100ms;
// After one rank has declined, the self-tests of the others may never finish.
constexpr int kVotesAfterRefusal = 10;

}  // namespace

void EngineVote::Ballot::decline(Kind how, std::string_view why) {
  kind = how;
  (why.empty() ? "it failed" : why).copy(text.data(), text.size() - 1);
}

EngineVote::EngineVote(Guard& guard, const GroupInfo& group_info, std::string engine)
    : guard_(guard), group_info_(group_info), engine_(std::move(engine)), all_(group_info.size()) {}

std::optional<EngineVote::Refusal> EngineVote::refusal_among(
    const GroupInfo& group_info, const std::vector<std::string>& reasons) {
  const auto first = std::ranges::find_if_not(reasons, &std::string::empty);
  if (first == reasons.end()) {
    return std::nullopt;
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < group_info.size(); ++rank) {
    if (reasons[rank] == *first) {
      ranks.push_back(group_info.ranks[rank]);
    }
  }
  return Refusal{ranks, cat(name_ranks(ranks), ": ", *first)};
}

Task EngineVote::compare_devices(std::uint64_t identity, const std::string& error) {
  own_.identity = identity;
  if (!error.empty()) {
    own_.decline(Ballot::Kind::No, error);
  }
  co_await vote();
  std::map<std::uint64_t, int> users;
  for (int rank = 0; rank < group_info_.size(); ++rank) {
    const auto [first, is_new] = users.emplace(all_[rank].identity, rank);
    if (!is_new && all_[rank].kind == Ballot::Kind::Yes) {
      all_[rank].decline(Ballot::Kind::No,
                         cat("it shares its device with rank ", group_info_.ranks[first->second]));
    }
  }
}

EngineVote::Ballot EngineVote::run_self_test(c10::Device device, const SelfTest& test,
                                             const CancelCheck& cancel_check) {
  Ballot ballot;
  try {
    dedicate_thread_to(device);
    const PrivateStream stream(device);
    const c10::StreamGuard guard(stream);
    test(cancel_check);
  } catch (const Declined& declined) {
    declined.own_reason.empty() ? ballot.decline(Ballot::Kind::TimedOut, declined.what())
                                : ballot.decline(Ballot::Kind::No, declined.own_reason);
  } catch (const SetupTimeout& timeout) {
    ballot.decline(Ballot::Kind::TimedOut, timeout.what());
  } catch (const std::exception& error) {
    ballot.decline(Ballot::Kind::No, first_line(error));
  }
  return ballot;
}

Task EngineVote::run(c10::Device device, const SelfTest& test, Seconds timeout) {
  struct Outcome {
    Ballot ballot;
    std::atomic<bool> is_known{false};
  };
  const auto outcome = std::make_shared<Outcome>();
  run_in_pool([awaited = std::weak_ptr(outcome), device, test] {
    const Ballot ballot = run_self_test(device, test, [&] {
      if (awaited.expired()) {
        throw Error(Failure::Kind::Aborted, {}, "the test was given up");
      }
    });
    if (const auto outcome = awaited.lock()) {
      outcome->ballot = ballot;
      outcome->is_known = true;
      Doorbell::own().ring();
    }
  });

  Stopwatch waited;
  int votes_left = kVotesAfterRefusal;
  do {
    const Seconds next_vote = waited.elapsed() + kVoteInterval;
    co_await until([&] { return outcome->is_known || waited.elapsed() > next_vote; });
    own_.kind = waited.elapsed() > timeout ? Ballot::Kind::Overdue : Ballot::Kind::Running;
    if (outcome->is_known) {
      own_ = outcome->ballot;
    }
    co_await vote();
    if (worst() == Ballot::Kind::Overdue) {
      const std::vector<int> ranks = ranks_still_running();
      throw Error(Failure::Kind::Timeout, ranks,
                  cat("group \"", group_info_.name, "\" reached its timeout after ",
                      timeout.count(), " s: ", engine_, " has not started on ", name_ranks(ranks)));
    }
    votes_left -= worst() > Ballot::Kind::Overdue ? 1 : 0;
  } while (votes_left > 0 && !ranks_still_running().empty());
}

Task EngineVote::vote() {
  Op op;
  op.signature.kind = CallKind::AllGather;
  op.signature.count = sizeof own_;
  op.signature.dtype = DtypeName("ballot bytes");
  op.in.push_back(bytes_of(own_));
  for (Ballot& ballot : all_) {
    op.out.push_back(std::as_writable_bytes(std::span(&ballot, 1)));
  }
  co_await guard_.run(op);
}

EngineVote::Ballot::Kind EngineVote::worst() const {
  return std::ranges::max_element(all_, {}, &Ballot::kind)->kind;
}

std::vector<int> EngineVote::ranks_still_running() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < group_info_.size(); ++rank) {
    if (all_[rank].kind == Ballot::Kind::Running || all_[rank].kind == Ballot::Kind::Overdue) {
      ranks.push_back(group_info_.ranks[rank]);
    }
  }
  return ranks;
}

std::optional<EngineVote::Refusal> EngineVote::refusal() const {
  const Ballot::Kind worst_kind = worst();
  std::vector<std::string> reasons(all_.size());
  for (int rank = 0; rank < group_info_.size(); ++rank) {
    if (all_[rank].kind == worst_kind) {
      reasons[rank] = all_[rank].text.data();
    }
  }
  return refusal_among(group_info_, reasons);
}

}  // namespace ucc_safe
