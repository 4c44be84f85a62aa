#include "bootstrap/handshake.h"

#include <unistd.h>

#include <memory>

#include "bootstrap/claims.h"
#include "common/codec.h"
#include "common/hash.h"
#include "common/process.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr const char* kAnnouncementKey = "announcement";
constexpr Seconds kWaitAfterConflict = 1500ms;  // so that late ranks get the error too
constexpr Seconds kWaitForReaders = 500ms;      // this process may host the store
constexpr std::size_t kMaxAttempts = 8;
constexpr std::size_t kMembersShown = 16;

std::string describe_members(const GroupInfo& group_info) {
  std::uint64_t digest = 0;
  bool is_identity = true;
  for (int i = 0; i < group_info.size(); ++i) {
    digest = mix(digest, group_info.ranks[i]);
    is_identity = is_identity && group_info.ranks[i] == i;
  }
  std::vector<std::string> shown;
  for (const int rank : window(std::span(group_info.ranks), 0, kMembersShown)) {
    shown.push_back(std::to_string(rank));
  }
  if (group_info.ranks.size() > kMembersShown) {
    shown.push_back("... #" + hex(digest));
  }
  return cat("size ", group_info.size(),
             is_identity ? "" : cat(" with members ", join(shown, ", ")));
}

class Handshake {
 public:
  Handshake(StoreClient& store_client, const std::string& payload)
      : store_client_(store_client),
        group_info_(store_client.group_info()),
        claim_{random_word(), group_info_.own_global_rank(), cat(host_name(), ", pid ", getpid()),
               describe_members(group_info_), payload} {}

  HandshakeResult run() {
    if (group_info_.rank == 0) {
      own_nonce_ = random_word();
      claims_ = std::make_unique<Claims>(store_client_, own_nonce_);
      store_client_.put(kAnnouncementKey, own_nonce_, 0, "");
      submit_claim(own_nonce_);
    }
    try {
      // Two processes may both claim rank 0 and lead, so a leader also follows.
      if (!store_client_.wait_until([&] { return follow() || lead(); }, store_client_.timeout())) {
        if (!claims_) {
          throw Error(timeout_failure());
        }
        decide();
      }
    } catch (const Interrupted& interrupted) {
      withdraw(store_client_.failure(
          {claim_.global_rank},
          cat("rank ", claim_.global_rank, " was interrupted", interrupted.remark)));
      throw;
    } catch (const Error& error) {
      withdraw(error.failure());
      throw;
    }
    if (outcome_.failed) {
      if (claims_ && !decided_) {
        decide(outcome_.failure);  // forward the other leader's decision to our followers
      }
      throw Error(outcome_.failure);
    }
    result_.reply = std::move(outcome_);
    return std::move(result_);
  }

 private:
  struct Attempt {
    std::uint64_t nonce = 0;
    std::int64_t ticket = 0;
    bool closed = false;  // it was decided without our claim
  };

  // A corrupt value may be left from an earlier attempt, so it is reported only on timeout.
  template <typename Use>
  void read(const std::string& name, Use use) {
    try {
      if (const auto bytes = store_client_.peek(name)) {
        use(decode_envelope(*bytes));
      }
    } catch (const Malformed& error) {
      decode_error_ = error.what();
    }
  }

  void submit_claim(std::uint64_t nonce) {
    const std::int64_t ticket = store_client_.add(attempt_key(nonce, "tickets"), 1);
    result_.keys.push_back(attempt_key(nonce, "claim/", ticket));
    store_client_.put(result_.keys.back(), nonce, 0, encode(claim_));
    attempts_.push_back({nonce, ticket});
    if (attempts_.size() > kMaxAttempts) {
      attempts_.erase(attempts_.begin());
    }
  }

  // Answers a new announcement. Returns true once another process has decided on our claim.
  bool follow() {
    read(kAnnouncementKey, [&](const StoreEnvelope& announcement) {
      if (std::ranges::count(attempts_, announcement.nonce, &Attempt::nonce) == 0) {
        submit_claim(announcement.nonce);
      }
    });
    bool decided = false;
    for (Attempt& attempt : attempts_) {
      if (!decided && !attempt.closed && attempt.nonce != own_nonce_) {
        const std::int64_t page = attempt.ticket / HandshakeDecision::kTicketsPerPage;
        read(attempt_key(attempt.nonce, "verdict/", page), [&](const StoreEnvelope& found) {
          decided = found.nonce == attempt.nonce &&
                    accept(attempt, decode<HandshakeDecision>(found.payload));
        });
      }
    }
    return decided;
  }

  bool accept(Attempt& attempt, HandshakeDecision decision) {
    attempt.closed = !contains(decision.claim_ids, claim_.id);
    if (attempt.closed) {
      return false;
    }
    if (decision.outcome.failed) {
      store_client_.best_effort(
          [&] { store_client_.add(attempt_key(attempt.nonce, "informed"), 1); });
    } else if (!decision.outcome.has_payloads_of(group_info_.size())) {
      throw Malformed("it lists other members");
    }
    result_.nonce = attempt.nonce;
    outcome_ = std::move(decision.outcome);
    return true;
  }

  // Reads new claims. Returns true once this process has decided.
  bool lead() {
    if (!claims_) {
      return false;
    }
    if (const int more = claims_->read_new(); more > 0) {
      store_client_.add(attempt_key(own_nonce_, "heard"), more);
      if (!since_conflict_ && claims_->conflict()) {
        since_conflict_.emplace();
      }
    }
    if (claims_->complete() ||
        (since_conflict_ && since_conflict_->elapsed() > kWaitAfterConflict)) {
      decide();
    }
    return decided_;
  }

  void decide(const std::optional<Failure>& failure = std::nullopt) {
    outcome_ = failure ? RoundReply{true, *failure, {}} : claims_->outcome();
    decided_ = true;
    result_.nonce = own_nonce_;
    const auto publish = [&](const RoundReply& outcome) {
      HandshakeDecision decision{{}, outcome};
      for (int page = 0; auto& ids : claims_->ids_by_page()) {
        decision.claim_ids = std::move(ids);
        store_client_.put(attempt_key(own_nonce_, "verdict/", page++), own_nonce_, 0,
                          encode(decision));
      }
    };
    if (!outcome_.failed) {
      publish(shorten(outcome_, {store_client_, own_nonce_, 0, result_.keys}));
      result_.keys.insert(result_.keys.end(),
                          {attempt_key(own_nonce_, "tickets"), attempt_key(own_nonce_, "heard")});
      return;
    }
    store_client_.best_effort([&] {
      publish(outcome_);
      const auto informed = [&] {
        return store_client_.add(attempt_key(own_nonce_, "informed"), 0);
      };
      store_client_.wait_until([&] { return informed() + 1 >= claims_->count(); }, kWaitForReaders);
    });
  }

  // Our claim stays in the store, so publish the failure, or later ranks would wait for us.
  void withdraw(const Failure& failure) {
    if (claims_) {
      decide(failure);
      return;
    }
    store_client_.best_effort([&] {
      for (const Attempt& attempt : attempts_) {
        if (!attempt.closed) {
          store_client_.put(round_key(attempt.nonce, 1, group_info_.rank), attempt.nonce, 1,
                            encode(RoundReply{true, failure, {}}));
        }
      }
    });
  }

  Failure timeout_failure() {
    const int leader = group_info_.ranks[0];
    if (!decode_error_.empty() || attempts_.empty()) {
      return missing_ranks_failure(store_client_, {leader}, decode_error_);
    }
    const Attempt& attempt = attempts_.back();
    if (attempt.closed) {
      Failure failure = missing_ranks_failure(store_client_, {leader}, "");
      failure.message +=
          cat("\n  The store holds an attempt that ended without this process. If it "
              "is not an earlier job's, rank ",
              claim_.global_rank, " came too late, is claimed twice, or has the wrong size (",
              claim_.members, ").");
      return failure;
    }
    Claims claims(store_client_, attempt.nonce);
    claims.read_new();
    if (const auto failure = claims.conflict()) {
      return *failure;
    }
    std::vector<int> ranks = claims.missing();
    const bool leader_read_ours = store_client_.add(attempt_key(attempt.nonce, "heard"), 0) >=
                                  claims.count_up_to(attempt.ticket);
    if (!contains(ranks, leader) && (ranks.empty() || !leader_read_ours)) {
      ranks.insert(ranks.begin(), leader);
    }
    return missing_ranks_failure(store_client_, ranks, claims.decode_error());
  }

  StoreClient& store_client_;
  const GroupInfo& group_info_;
  const Claim claim_;
  std::vector<Attempt> attempts_;
  std::string decode_error_;
  RoundReply outcome_;
  HandshakeResult result_;

  // Leader only.
  std::uint64_t own_nonce_ = 0;
  std::unique_ptr<Claims> claims_;
  std::optional<Stopwatch> since_conflict_;
  bool decided_ = false;
};

}  // namespace

HandshakeResult handshake(StoreClient& store_client, const std::string& payload) {
  return Handshake(store_client, payload).run();
}

RoundReply shorten(RoundReply& reply, Relay relay) {
  if (all_equal(reply.payloads)) {  // most rounds are votes in which all say the same
    reply.payloads.resize(1);
  }
  if (const std::string table = encode(reply.payloads); relay.is_worthwhile(table.size())) {
    reply.relayed = relay.store(table);
    return {false, {}, {}, reply.relayed};
  }
  return reply;
}

std::string round_key(std::uint64_t nonce, std::uint32_t round, int rank) {
  return attempt_key(nonce, round, "/", rank);
}

}  // namespace ucc_safe
