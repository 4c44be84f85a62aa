#include "bootstrap/handshake.h"

#include <unistd.h>

#include <map>
#include <set>

#include "common/codec.h"
#include "common/hash.h"
#include "common/mismatch.h"
#include "common/process.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr const char* kAnnouncementKey = "announcement";
constexpr Seconds kWaitAfterConflict = 1500ms;  // so that late ranks get the error too
constexpr Seconds kWaitForReaders = 500ms;      // this process may host the store
constexpr std::size_t kMaxAttempts = 8;
constexpr std::size_t kMembersShown = 16;

struct Claim {
  std::uint64_t id = 0;
  int global_rank = 0;
  std::string process;  // "node7, pid 4411"
  std::string members;  // its view of the group's size and ranks
  std::string payload;
  void fields(auto& io) { io(id, global_rank, process, members, payload); }
};

struct Decision {
  std::vector<std::uint64_t> claim_ids;  // of all claims that the leader read
  RoundReply outcome;
  void fields(auto& io) { io(claim_ids, outcome); }
};

std::string key(std::uint64_t nonce, const auto&... name) { return cat(hex(nonce), "/", name...); }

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

// The claims submitted under one nonce. Each is stored under a ticket drawn from a counter.
class Claims {
 public:
  Claims(StoreClient& store_client, std::uint64_t nonce)
      : store_client_(store_client), nonce_(nonce) {}

  // Returns how many more were read.
  int read_new() {
    const std::int64_t max_tickets =
        std::int64_t{2} * std::max(largest_size_, store_client_.group_info().size()) + 8;
    const std::int64_t issued = std::min(store_client_.add(key(nonce_, "tickets"), 0), max_tickets);
    const int before = count();
    for (int ticket = 1; ticket <= issued; ++ticket) {
      if (!tickets_read_.contains(ticket)) {
        if (const auto bytes = store_client_.peek(key(nonce_, "claim/", ticket))) {
          add(ticket, *bytes);
        }
      }
    }
    return count() - before;
  }

  int count() const { return static_cast<int>(tickets_read_.size()); }
  std::int64_t count_up_to(std::int64_t ticket) const {
    return std::ranges::count_if(tickets_read_, [&](int one) { return one <= ticket; });
  }
  bool complete() const {
    return count() >= std::max(largest_size_, store_client_.group_info().size());
  }

  std::optional<Failure> conflict() const {
    std::vector<RankValue> rank_values;
    std::map<int, std::vector<std::string>> claimants;
    for (const auto& [rank, claim] : claims_) {
      rank_values.push_back({claim.global_rank, claim.members});
      claimants[claim.global_rank].push_back(claim.process);
    }
    std::erase_if(claimants, [](const auto& entry) { return entry.second.size() == 1; });
    if (!claimants.empty()) {
      std::vector<int> ranks;
      std::vector<std::string> lines;
      for (const auto& [rank, processes] : claimants) {
        ranks.push_back(rank);
        lines.push_back(cat("rank ", rank, " is claimed ",
                            processes.size() == 2 ? "twice" : cat(processes.size(), " times"), " (",
                            join(processes, "; "), ")"));
      }
      return store_client_.failure(ranks, join(lines, ", and "));
    }
    if (std::ranges::any_of(rank_values,
                            [&](const RankValue& s) { return s.text != rank_values[0].text; })) {
      return describe_mismatch(
          Failure::Kind::Bootstrap,
          store_client_.failure({}, "ranks disagree on its size or members").message, rank_values);
    }
    return std::nullopt;
  }

  std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < store_client_.group_info().size(); ++rank) {
      if (!claims_.contains(rank)) {
        ranks.push_back(store_client_.group_info().ranks[rank]);
      }
    }
    return ranks;
  }

  Failure peer_loss(const std::vector<int>& ranks) const {
    return store_client_.failure(
        ranks,
        decode_error_.empty()
            ? cat(name_ranks(ranks), " did not arrive within the timeout of ",
                  store_client_.timeout().count(), " s")
            : cat("the store holds no sound record of ", name_ranks(ranks), ": ", decode_error_));
  }

  Decision decision() const {
    Decision decision;
    for (const auto& [rank, claim] : claims_) {
      decision.claim_ids.push_back(claim.id);
      decision.outcome.payloads.push_back(claim.payload);
    }
    if (const auto failure = conflict()) {
      decision.outcome = {true, *failure, {}};
    } else if (const auto ranks = missing(); !ranks.empty()) {
      decision.outcome = {true, peer_loss(ranks), {}};
    }
    return decision;
  }

 private:
  void add(int ticket, const std::string& bytes) {
    try {
      const StoreEnvelope envelope = decode_envelope(bytes);
      if (envelope.nonce != nonce_) {
        return;  // stale; the current value may still appear
      }
      if (envelope.round != 0 || envelope.rank < 0 || envelope.rank >= envelope.size) {
        throw Malformed("it belongs elsewhere");
      }
      claims_.emplace(envelope.rank, decode<Claim>(envelope.payload));
      largest_size_ = std::max(largest_size_, envelope.size);
    } catch (const Malformed& error) {
      decode_error_ = error.what();
    }
    tickets_read_.insert(ticket);
  }

  StoreClient& store_client_;
  std::uint64_t nonce_;
  std::set<int> tickets_read_;
  std::multimap<int, Claim> claims_;
  int largest_size_ = 0;
  std::string decode_error_;
};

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
      store_client_.put(kAnnouncementKey, envelope(own_nonce_, ""));
      submit_claim(own_nonce_);
    }
    try {
      // Two processes may both claim rank 0 and lead, so a leader also follows.
      if (!store_client_.wait_until([&] { return follow() || lead(); }, store_client_.timeout())) {
        claims_ ? decide() : throw Error(timeout_failure());
      }
    } catch (const Interrupted&) {
      withdraw(store_client_.failure({claim_.global_rank},
                                     cat("rank ", claim_.global_rank, " was interrupted")));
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
    result_.payloads = std::move(outcome_.payloads);
    return std::move(result_);
  }

 private:
  struct Attempt {
    std::uint64_t nonce = 0;
    std::int64_t ticket = 0;
    bool closed = false;  // it was decided without our claim
  };

  StoreEnvelope envelope(std::uint64_t nonce, std::string payload) const {
    return {nonce, 0, group_info_.rank, group_info_.size(), std::move(payload)};
  }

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
    const std::int64_t ticket = store_client_.add(key(nonce, "tickets"), 1);
    result_.keys.push_back(key(nonce, "claim/", ticket));
    store_client_.put(result_.keys.back(), envelope(nonce, encode(claim_)));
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
        read(key(attempt.nonce, "verdict"), [&](const StoreEnvelope& found) {
          decided =
              found.nonce == attempt.nonce && accept(attempt, decode<Decision>(found.payload));
        });
      }
    }
    return decided;
  }

  bool accept(Attempt& attempt, Decision decision) {
    attempt.closed = !contains(decision.claim_ids, claim_.id);
    if (attempt.closed) {
      return false;
    }
    if (decision.outcome.failed) {
      store_client_.try_briefly([&] { store_client_.add(key(attempt.nonce, "informed"), 1); });
    } else if (decision.outcome.payloads.size() != group_info_.ranks.size()) {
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
      store_client_.add(key(own_nonce_, "heard"), more);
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
    Decision decision = claims_->decision();
    if (failure) {
      decision.outcome = {true, *failure, {}};
    }
    decided_ = true;
    result_.nonce = own_nonce_;
    outcome_ = decision.outcome;
    const auto publish = [&] {
      store_client_.put(key(own_nonce_, "verdict"), envelope(own_nonce_, encode(decision)));
    };
    if (!outcome_.failed) {
      publish();
      result_.keys.insert(result_.keys.end(),
                          {key(own_nonce_, "tickets"), key(own_nonce_, "heard")});
      return;
    }
    store_client_.try_briefly([&] {
      publish();
      const auto informed = [&] { return store_client_.add(key(own_nonce_, "informed"), 0); };
      store_client_.wait_until([&] { return informed() + 1 >= std::ssize(decision.claim_ids); },
                               kWaitForReaders);
    });
  }

  // Our claim stays in the store, so publish the failure, or later ranks would wait for us.
  void withdraw(const Failure& failure) {
    if (claims_) {
      decide(failure);
      return;
    }
    store_client_.try_briefly([&] {
      for (const Attempt& attempt : attempts_) {
        if (!attempt.closed) {
          store_client_.put(round_key(attempt.nonce, 1, group_info_.rank),
                            {attempt.nonce, 1, group_info_.rank, group_info_.size(),
                             encode(RoundReply{true, failure, {}})});
        }
      }
    });
  }

  Failure timeout_failure() {
    const int leader = group_info_.ranks[0];
    if (!decode_error_.empty()) {
      return store_client_.failure(
          {leader}, cat("the store holds no sound record of rank ", leader, ": ", decode_error_));
    }
    if (attempts_.empty()) {
      return Claims(store_client_, 0).peer_loss({leader});
    }
    const Attempt& attempt = attempts_.back();
    Claims claims(store_client_, attempt.nonce);
    if (attempt.closed) {
      Failure failure = claims.peer_loss({leader});
      failure.message +=
          cat("\n  The store holds an attempt that ended without this process. If it "
              "is not an earlier job's, rank ",
              claim_.global_rank, " came too late, is claimed twice, or has the wrong size (",
              claim_.members, ").");
      return failure;
    }
    claims.read_new();
    if (const auto failure = claims.conflict()) {
      return *failure;
    }
    std::vector<int> ranks = claims.missing();
    const bool leader_read_ours =
        store_client_.add(key(attempt.nonce, "heard"), 0) >= claims.count_up_to(attempt.ticket);
    if (!contains(ranks, leader) && (ranks.empty() || !leader_read_ours)) {
      ranks.insert(ranks.begin(), leader);
    }
    return claims.peer_loss(ranks);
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

std::string round_key(std::uint64_t nonce, std::uint32_t round, int rank) {
  return key(nonce, round, "/", rank);
}

}  // namespace ucc_safe
