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
constexpr Seconds kWaitForLatecomers = 1500ms;  // so that they too hear of a conflict
constexpr Seconds kWaitForReaders = 500ms;      // this process may host the store
constexpr std::size_t kAnnouncementsFollowed = 8;
constexpr std::size_t kMembersShown = 16;

struct Claim {
  std::uint64_t secret = 0;
  int global_rank = 0;
  std::string process;  // "node7, pid 4411"
  std::string members;  // as it sees them
  std::string payload;
  void fields(auto& io) { io(secret, global_rank, process, members, payload); }
};

struct Verdict {
  std::vector<std::uint64_t> secrets;  // of everyone that was heard
  RoundReply outcome;
  void fields(auto& io) { io(secrets, outcome); }
};

std::string key(std::uint64_t nonce, const auto&... name) { return cat(hex(nonce), "/", name...); }

std::string describe_members(const GroupInfo& group_info) {
  std::uint64_t digest = 0;
  bool counts_up = true;
  for (int i = 0; i < group_info.size(); ++i) {
    digest = mix(digest, group_info.ranks[i]);
    counts_up = counts_up && group_info.ranks[i] == i;
  }
  std::vector<std::string> shown;
  for (const int rank : window(std::span(group_info.ranks), 0, kMembersShown)) {
    shown.push_back(std::to_string(rank));
  }
  if (group_info.ranks.size() > kMembersShown) {
    shown.push_back("... #" + hex(digest));
  }
  return cat("size ", group_info.size(), counts_up ? "" : cat(" with members ", join(shown, ", ")));
}

// The claims made under one nonce, which lie in the store in the order of their tickets.
class Claims {
 public:
  Claims(StoreClient& store_client, std::uint64_t nonce)
      : store_client_(store_client), nonce_(nonce) {}

  // Returns how many more were read.
  int read_new() {
    const std::int64_t most =
        std::int64_t{2} * std::max(largest_size_, store_client_.group_info().size()) + 8;
    const std::int64_t issued = std::min(store_client_.add(key(nonce_, "tickets"), 0), most);
    const int before = heard();
    for (int ticket = 1; ticket <= issued; ++ticket) {
      if (!read_.contains(ticket)) {
        if (const auto bytes = store_client_.peek(key(nonce_, "claim/", ticket))) {
          take(ticket, *bytes);
        }
      }
    }
    return heard() - before;
  }

  int heard() const { return static_cast<int>(read_.size()); }
  std::int64_t heard_up_to(std::int64_t ticket) const {
    return std::ranges::count_if(read_, [&](int one) { return one <= ticket; });
  }
  bool all_heard() const {
    return heard() >= std::max(largest_size_, store_client_.group_info().size());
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
        ranks, damage_.empty()
                   ? cat(name_ranks(ranks), " did not arrive within the timeout of ",
                         store_client_.timeout().count(), " s")
                   : cat("the store holds no sound record of ", name_ranks(ranks), ": ", damage_));
  }

  Verdict verdict() const {
    Verdict verdict;
    for (const auto& [rank, claim] : claims_) {
      verdict.secrets.push_back(claim.secret);
      verdict.outcome.payloads.push_back(claim.payload);
    }
    if (const auto failure = conflict()) {
      verdict.outcome = {true, *failure, {}};
    } else if (const auto ranks = missing(); !ranks.empty()) {
      verdict.outcome = {true, peer_loss(ranks), {}};
    }
    return verdict;
  }

 private:
  void take(int ticket, const std::string& bytes) {
    try {
      const StoreEnvelope record = decode_envelope(bytes);
      if (record.nonce != nonce_) {
        return;  // stale, and the true value may yet show
      }
      if (record.round != 0 || record.rank < 0 || record.rank >= record.size) {
        throw Malformed("it belongs elsewhere");
      }
      claims_.emplace(record.rank, decode<Claim>(record.payload));
      largest_size_ = std::max(largest_size_, record.size);
    } catch (const Malformed& flaw) {
      damage_ = flaw.what();
    }
    read_.insert(ticket);
  }

  StoreClient& store_client_;
  std::uint64_t nonce_;
  std::set<int> read_;
  std::multimap<int, Claim> claims_;
  int largest_size_ = 0;
  std::string damage_;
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
      led_ = std::make_unique<Claims>(store_client_, own_nonce_);
      store_client_.put(kAnnouncementKey, record(own_nonce_, ""));
      answer(own_nonce_);
    }
    try {
      // A second process that claims the first rank leads as well, so leaders follow too.
      if (!store_client_.wait_until([&] { return follow() || lead(); }, store_client_.timeout())) {
        led_ ? pronounce() : throw Error(explain_silence());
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
      if (led_ && !pronounced_) {
        pronounce(outcome_.failure);  // pass a rival's verdict on to those who answered us
      }
      throw Error(outcome_.failure);
    }
    handshake_.payloads = std::move(outcome_.payloads);
    return std::move(handshake_);
  }

 private:
  struct Answered {
    std::uint64_t nonce = 0;
    std::int64_t ticket = 0;
    bool closed = false;  // it has a verdict that is not about us
  };

  StoreEnvelope record(std::uint64_t nonce, std::string payload) const {
    return {nonce, 0, group_info_.rank, group_info_.size(), std::move(payload)};
  }

  // Damage is only remembered, since it may be an earlier attempt's.
  template <typename Use>
  void read(const std::string& name, Use use) {
    try {
      if (const auto bytes = store_client_.peek(name)) {
        use(decode_envelope(*bytes));
      }
    } catch (const Malformed& flaw) {
      damage_ = flaw.what();
    }
  }

  void answer(std::uint64_t nonce) {
    const std::int64_t ticket = store_client_.add(key(nonce, "tickets"), 1);
    handshake_.keys.push_back(key(nonce, "claim/", ticket));
    store_client_.put(handshake_.keys.back(), record(nonce, encode(claim_)));
    answered_.push_back({nonce, ticket});
    if (answered_.size() > kAnnouncementsFollowed) {
      answered_.erase(answered_.begin());
    }
  }

  bool follow() {
    read(kAnnouncementKey, [&](const StoreEnvelope& announcement) {
      if (std::ranges::count(answered_, announcement.nonce, &Answered::nonce) == 0) {
        answer(announcement.nonce);
      }
    });
    bool decided = false;
    for (Answered& attempt : answered_) {
      if (!decided && !attempt.closed && attempt.nonce != own_nonce_) {
        read(key(attempt.nonce, "verdict"), [&](const StoreEnvelope& found) {
          decided = found.nonce == attempt.nonce && accept(attempt, decode<Verdict>(found.payload));
        });
      }
    }
    return decided;
  }

  bool accept(Answered& attempt, Verdict verdict) {
    attempt.closed = !contains(verdict.secrets, claim_.secret);
    if (attempt.closed) {
      return false;
    }
    if (verdict.outcome.failed) {
      store_client_.try_briefly([&] { store_client_.add(key(attempt.nonce, "informed"), 1); });
    } else if (verdict.outcome.payloads.size() != group_info_.ranks.size()) {
      throw Malformed("it lists other members");
    }
    handshake_.nonce = attempt.nonce;
    outcome_ = std::move(verdict.outcome);
    return true;
  }

  bool lead() {
    if (!led_) {
      return false;
    }
    if (const int more = led_->read_new(); more > 0) {
      store_client_.add(key(own_nonce_, "heard"), more);
      if (!since_conflict_ && led_->conflict()) {
        since_conflict_.emplace();
      }
    }
    if (led_->all_heard() || (since_conflict_ && since_conflict_->elapsed() > kWaitForLatecomers)) {
      pronounce();
    }
    return pronounced_;
  }

  void pronounce(const std::optional<Failure>& failure = std::nullopt) {
    Verdict verdict = led_->verdict();
    if (failure) {
      verdict.outcome = {true, *failure, {}};
    }
    pronounced_ = true;
    handshake_.nonce = own_nonce_;
    outcome_ = verdict.outcome;
    const auto publish = [&] {
      store_client_.put(key(own_nonce_, "verdict"), record(own_nonce_, encode(verdict)));
    };
    if (!outcome_.failed) {
      publish();
      handshake_.keys.insert(handshake_.keys.end(),
                             {key(own_nonce_, "tickets"), key(own_nonce_, "heard")});
      return;
    }
    store_client_.try_briefly([&] {
      publish();
      const auto informed = [&] { return store_client_.add(key(own_nonce_, "informed"), 0); };
      store_client_.wait_until([&] { return informed() + 1 >= std::ssize(verdict.secrets); },
                               kWaitForReaders);
    });
  }

  // Our claim stands in the store, so those who come later must not wait for us.
  void withdraw(const Failure& failure) {
    if (led_) {
      pronounce(failure);
      return;
    }
    store_client_.try_briefly([&] {
      for (const Answered& attempt : answered_) {
        if (!attempt.closed) {
          store_client_.put(round_key(attempt.nonce, 1, group_info_.rank),
                            {attempt.nonce, 1, group_info_.rank, group_info_.size(),
                             encode(RoundReply{true, failure, {}})});
        }
      }
    });
  }

  Failure explain_silence() {
    const int leader = group_info_.ranks[0];
    if (!damage_.empty()) {
      return store_client_.failure(
          {leader}, cat("the store holds no sound record of rank ", leader, ": ", damage_));
    }
    if (answered_.empty()) {
      return Claims(store_client_, 0).peer_loss({leader});
    }
    const Answered& attempt = answered_.back();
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
    const bool leader_heard_us =
        store_client_.add(key(attempt.nonce, "heard"), 0) >= claims.heard_up_to(attempt.ticket);
    if (!contains(ranks, leader) && (ranks.empty() || !leader_heard_us)) {
      ranks.insert(ranks.begin(), leader);
    }
    return claims.peer_loss(ranks);
  }

  StoreClient& store_client_;
  const GroupInfo& group_info_;
  const Claim claim_;
  std::vector<Answered> answered_;
  std::string damage_;
  RoundReply outcome_;
  HandshakeResult handshake_;

  // Of the first rank.
  std::uint64_t own_nonce_ = 0;
  std::unique_ptr<Claims> led_;
  std::optional<Stopwatch> since_conflict_;
  bool pronounced_ = false;
};

}  // namespace

HandshakeResult handshake(StoreClient& store_client, const std::string& payload) {
  return Handshake(store_client, payload).run();
}

std::string round_key(std::uint64_t nonce, std::uint32_t round, int rank) {
  return key(nonce, round, "/", rank);
}

}  // namespace ucc_safe
