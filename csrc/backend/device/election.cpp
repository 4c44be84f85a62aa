#include "backend/device/election.h"

#include "backend/device/streams.h"
#include "core/doorbell.h"
#include "core/trial.h"

namespace ucc_safe {

void Election::Ballot::decline(Kind how, std::string_view why) {
  kind = how;
  (why.empty() ? "it failed" : why).copy(text.data(), text.size());
}

Election::Election(Collectives& collectives, const Party& party)
    : collectives_(collectives), party_(party), all_(party.size()) {}

std::optional<Election::Refusal> Election::refusal_among(const Party& party,
                                                         const std::vector<std::string>& reasons) {
  const auto first = std::ranges::find_if_not(reasons, &std::string::empty);
  if (first == reasons.end()) {
    return std::nullopt;
  }
  std::vector<int> ranks;
  for (int member = 0; member < party.size(); ++member) {
    if (reasons[member] == *first) {
      ranks.push_back(party.ranks[member]);
    }
  }
  return Refusal{ranks, cat(name_ranks(ranks), ": ", *first)};
}

Task Election::compare_devices(std::uint64_t identity, const std::string& trouble) {
  own_.identity = identity;
  if (!trouble.empty()) {
    own_.decline(Ballot::Kind::No, trouble);
  }
  co_await vote();
  std::map<std::uint64_t, int> users;
  for (int member = 0; member < party_.size(); ++member) {
    const auto [first, is_new] = users.emplace(all_[member].identity, member);
    if (!is_new && all_[member].kind == Ballot::Kind::Yes) {
      all_[member].decline(Ballot::Kind::No,
                           cat("it shares its device with rank ", party_.ranks[first->second]));
    }
  }
  count();
}

Task Election::hold_trial(c10::Device device, const Trial& trial) {
  struct Outcome {
    Ballot ballot;
    std::atomic<bool> is_known{false};
  };
  co_await vote();  // so that all start the clock together
  const auto outcome = std::make_shared<Outcome>();
  start_thread("ucc_safe:trial", [awaited = std::weak_ptr(outcome), device, trial] {
    Ballot ballot;
    try {
      dedicate_thread_to(device);
      const c10::StreamGuard guard(pooled_stream(device, true));
      trial([&] {
        if (awaited.expired()) {
          throw Error(Failure::Kind::Aborted, {}, "the trial was given up");
        }
      });
    } catch (const Declined& declined) {
      declined.own_reason.empty() ? ballot.decline(Ballot::Kind::WaitedInVain, declined.what())
                                  : ballot.decline(Ballot::Kind::No, declined.own_reason);
    } catch (const TrialTimeout& timeout) {
      ballot.decline(Ballot::Kind::WaitedInVain, timeout.what());
    } catch (const std::exception& error) {
      ballot.decline(Ballot::Kind::No, first_line(error));
    }
    if (const auto outcome = awaited.lock()) {
      outcome->ballot = ballot;
      outcome->is_known = true;
      Doorbell::own().ring();
    }
  }).detach();

  const Seconds limit = 60s + 100ms * party_.size();
  Stopwatch waited;
  co_await until([&] { return outcome->is_known || waited.elapsed() > limit; });
  if (outcome->is_known) {
    own_ = outcome->ballot;
  } else {
    own_.decline(Ballot::Kind::WaitedInVain,
                 cat("its test did not finish within ", limit.count(), " s"));
  }
  co_await vote();
  count();
}

Task Election::vote() {
  Op op;
  op.signature.kind = CallKind::AllGather;
  op.signature.count = sizeof own_;
  op.signature.dtype = DtypeName("ballot bytes");
  op.in.push_back(bytes_of(own_));
  for (Ballot& ballot : all_) {
    op.out.push_back(std::as_writable_bytes(std::span(&ballot, 1)));
  }
  co_await collectives_.run(op);
}

void Election::count() {
  const Ballot::Kind gravest = std::ranges::max_element(all_, {}, &Ballot::kind)->kind;
  std::vector<std::string> reasons;
  reasons.reserve(all_.size());
  for (const Ballot& ballot : all_) {
    reasons.emplace_back(ballot.text.begin(), ballot.kind == gravest
                                                  ? std::ranges::find(ballot.text, '\0')
                                                  : ballot.text.begin());
  }
  refusal_ = refusal_among(party_, reasons);
}

}  // namespace ucc_safe
