#include "collectives/exact_check.h"

#include <set>

#include "common/doorbell.h"
#include "common/mismatch.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kLinesShown = 8;
// A callback that takes longer may be waiting for this very call.
constexpr Seconds kWaitForCallbacks = 5s;

struct Details {
  std::array<char, 640> origin{};
  std::uint32_t stack = 0;
  std::uint8_t has_remark = 0;
  std::uint8_t has_raced = 0;     // a callback has made a collective since this call was made
  std::uint8_t is_mispaired = 0;  // likewise, and other ranks made this call in that callback
  SharedMemory shared;
};

// What one rank sends to another, or expects from it.
struct Part {
  std::uint64_t count = 0;
  Shape shape;
};

struct BadPair {
  int from = -1;  // -1 for none
  int to = -1;
  Part sent;
  Part expected;
};

template <typename Item>
std::vector<Bytes> parts_of(std::vector<Item>& items) {
  std::vector<Bytes> parts;
  parts.reserve(items.size());
  for (Item& item : items) {
    parts.push_back(std::as_writable_bytes(std::span(&item, 1)));
  }
  return parts;
}

class ExactCheck {
 public:
  ExactCheck(const Op& op, Call& call, const GroupInfo& group_info, Guard& guard)
      : op_(op),
        call_(call),
        group_info_(group_info),
        guard_(guard),
        fingerprints_(group_info.size()),
        details_(group_info.size()) {}

  Task run(const Fingerprint& fingerprint) {
    fingerprints_[group_info_.rank] = fingerprint;
    co_await all_gather_items(fingerprints_);
    const bool is_same_call = same_call(fingerprints_);
    if (is_same_call && may_race(fingerprints_) && call_.may_race) {
      co_await await_callbacks();
    }
    if (is_same_call) {
      co_await await_others_callback();
    }
    call_.origin.is_requested = true;
    Doorbell::own().ring();
    co_await until([&] { return call_.origin.is_located.load(); });
    Details& own = details_[group_info_.rank];
    call_.origin.text().copy(own.origin.data(), own.origin.size());
    own.stack = call_.origin.stack;
    own.has_remark = call_.origin.remark.empty() ? 0 : 1;
    own.shared = op_.shared;
    co_await all_gather_items(details_);

    if (!is_same_call) {
      refuse(describe_calls(), "");
    }
    check_race();
    check_shared_memory();
    if (!balanced(fingerprints_)) {
      co_await check_pairs();
    }
  }

 private:
  template <typename Item>
  Task all_gather_items(std::vector<Item>& items) {
    Op op;
    op.signature.kind = CallKind::AllGather;
    op.out = parts_of(items);
    op.in.emplace_back(op.out[group_info_.rank]);
    co_await guard_.run_unchecked(op);
  }

  bool has_raced() const { return call_.futures->callback_calls != call_.callback_calls; }

  // Another rank has made this call in a callback that has yet to make it here. Callbacks of a
  // lesser depth do not count, since they may be waiting for this call's.
  Task await_others_callback() {
    const auto is_pending = [&](const Fingerprint& one) {
      return one.callback != call_.origin.callback &&
             PendingFutures::is_pending(one.callback, call_.origin.depth);
    };
    const auto other = std::ranges::find_if(fingerprints_, is_pending);
    if (other != fingerprints_.end()) {
      Stopwatch waited;
      co_await until([&] {
        return has_raced() || !is_pending(*other) || waited.elapsed() > kWaitForCallbacks;
      });
      details_[group_info_.rank].is_mispaired = has_raced() ? 1 : 0;
    }
  }

  // The earlier calls have finished, so their callbacks are running or about to.
  Task await_callbacks() {
    PendingFutures& futures = *call_.futures;
    Stopwatch waited;
    co_await until([&] {
      return has_raced() || !futures.has_before(call_.number()) ||
             waited.elapsed() > kWaitForCallbacks;
    });
    futures.ignore_before(call_.number());
    details_[group_info_.rank].has_raced = has_raced() ? 1 : 0;
  }

  // Ranks that agree get the same text, even if one is flat or their pairwise counts differ.
  std::vector<RankValue> describe_calls() const {
    std::vector<RankValue> rank_values;
    std::vector<const Fingerprint*> distinct;
    const bool shows_shapes = !same_shapes(fingerprints_);
    const bool shows_layers = !same_layers(fingerprints_);
    for (int rank = 0; rank < group_info_.size(); ++rank) {
      const Fingerprint& own = fingerprints_[rank];
      const auto is_alike = [&](const Fingerprint* other) { return same_fields(own, *other); };
      if (std::ranges::none_of(distinct, is_alike)) {
        distinct.push_back(&own);
      }
      const Fingerprint& first = **std::ranges::find_if(distinct, is_alike);
      rank_values.push_back(
          {group_info_.ranks[rank],
           cat(describe(first.signature).view(), shows_shapes ? own.signature.shape.text() : "",
               shows_layers && own.layer != 0
                   ? cat(own.signature.is_internal != 0 ? " #" : " for layer #",
                         own.layer % 1'000'000)
                   : "",
               first.call == fingerprints_[0].call ? "" : cat(" as call ", first.call))});
    }
    return rank_values;
  }

  void check_race() const {
    if (std::ranges::any_of(details_, &Details::is_mispaired) ||
        (std::ranges::any_of(details_, &Details::has_raced) &&
         !all_equal(details_, &Details::stack))) {
      std::vector<RankValue> rank_values = describe_calls();
      for (int rank = 0; rank < group_info_.size(); ++rank) {
        rank_values[rank].text +=
            cat(" from stack #", (details_[rank].stack ^ fingerprints_[rank].callback) % 1'000'000);
      }
      refuse(rank_values,
             ", because a future's callback and another thread both make collectives on it; give "
             "one of them a group of its own");
    }
  }

  void check_shared_memory() const {
    for (int writer = 0; writer < group_info_.size(); ++writer) {
      const SharedMemory::Range& written = details_[writer].shared.written;
      for (int other = 0; written.size > 0 && other < group_info_.size(); ++other) {
        const SharedMemory& theirs = details_[other].shared;
        if (other != writer &&
            (written.overlaps(theirs.read) || written.overlaps(theirs.written))) {
          const std::vector<int> both{group_info_.ranks[std::min(writer, other)],
                                      group_info_.ranks[std::max(writer, other)]};
          refuse({Failure::Kind::Mismatch, both,
                  cat(headline(), ": ", name_ranks(both), " give ", call_name(op_.signature.kind),
                      " the same shared memory, so one would overwrite the other's data. "
                      "mp.spawn shares the tensors in its arguments; clone() them")},
                 {writer, other});
        }
      }
    }
  }

  // The balance shows only that some pair of ranks may disagree. To find it, each rank tells each
  // other what it sends, and then all gather the pairs that differ.
  Task check_pairs() {
    const int self = group_info_.rank;
    const auto count_of = [&](const auto& parts, int rank) {
      return is_pairwise(op_.signature.kind) ? parts[rank].size() / op_.element_size : 0;
    };
    std::vector<Part> sent(group_info_.size());
    std::vector<Part> incoming(group_info_.size());
    Op exchange;
    exchange.signature.kind = CallKind::AllToAll;
    exchange.out = parts_of(incoming);
    for (int rank = 0; rank < group_info_.size(); ++rank) {
      sent[rank] = {count_of(op_.in, rank), op_.shape_sent(rank)};
      exchange.in.push_back(bytes_of(sent[rank]));
    }
    co_await guard_.run_unchecked(exchange);

    // Two pairs per rank are enough to tell a wrong receiver from a wrong sender.
    std::vector<std::array<BadPair, 2>> found(group_info_.size());
    for (int rank = 0; rank < group_info_.size(); ++rank) {
      const Part expected{count_of(op_.out, rank), op_.shape_expected(rank)};
      if (expected.count != incoming[rank].count || !expected.shape.fits(incoming[rank].shape)) {
        found[self][found[self][0].from < 0 ? 0 : 1] = {rank, self, incoming[rank], expected};
      }
    }
    co_await all_gather_items(found);
    std::vector<BadPair> pairs;
    for (const auto& of_rank : found) {
      std::ranges::copy_if(of_rank, std::back_inserter(pairs), [&](const BadPair& pair) {
        return std::min(pair.from, pair.to) >= 0 &&
               std::max(pair.from, pair.to) < group_info_.size();
      });
    }
    if (!pairs.empty()) {
      refuse(describe_pairs(pairs), {pairs[0].from, pairs[0].to});
    }
  }

  // Blames the ranks that are in every bad pair. If there is none, blames all that are in any.
  Failure describe_pairs(const std::vector<BadPair>& pairs) const {
    const std::vector<int>& ranks = group_info_.ranks;
    Failure failure{Failure::Kind::Mismatch, {}, headline()};
    for (const auto& [from, to, sent, expected] : window(std::span(pairs), 0, kLinesShown)) {
      const bool same_count = sent.count == expected.count;
      failure.message +=
          cat("\n  ", call_name(op_.signature.kind), ": rank ", ranks[from], " sends ",
              same_count ? "data" + sent.shape.text()
                         : cat(sent.count, " x ", op_.signature.dtype.view()),
              " to rank ", ranks[to], ", which expects ",
              same_count ? "it" + expected.shape.text() : cat(expected.count));
    }
    std::map<int, std::size_t> pairs_by_rank;
    for (const BadPair& pair : pairs) {
      ++pairs_by_rank[ranks[pair.from]];
      pairs_by_rank[ranks[pair.to]] += pair.to == pair.from ? 0 : 1;
    }
    const auto is_in_all = [&](const auto& entry) { return entry.second == pairs.size(); };
    const bool has_common_rank = std::ranges::any_of(pairs_by_rank, is_in_all);
    for (const auto& entry : pairs_by_rank) {
      if (!has_common_rank || is_in_all(entry)) {
        failure.ranks.push_back(entry.first);
      }
    }
    return failure;
  }

  std::string headline() const {
    return cat("ranks disagree on call ", fingerprints_[0].call, " of group \"", group_info_.name,
               "\"");
  }

  [[noreturn]] void refuse(const std::vector<RankValue>& rank_values, const char* reason) const {
    std::set<std::string> seen;
    std::set<int> one_of_each;
    for (int rank = 0; rank < group_info_.size() && one_of_each.size() < kLinesShown; ++rank) {
      if (seen.insert(rank_values[rank].text).second) {
        one_of_each.insert(rank);
      }
    }
    refuse(describe_mismatch(Failure::Kind::Mismatch, headline() + reason, rank_values),
           one_of_each);
  }

  // Adds where the `shown` ranks made the call, and those that are handling an exception.
  [[noreturn]] void refuse(Failure failure, std::set<int> shown) const {
    for (int rank = 0; rank < group_info_.size() && shown.size() < kLinesShown; ++rank) {
      if (details_[rank].has_remark != 0) {
        shown.insert(rank);
      }
    }
    for (const int rank : shown) {
      const auto& origin = details_[rank].origin;
      failure.message += cat("\n  rank ", group_info_.ranks[rank], " made it",
                             std::string(origin.begin(), std::ranges::find(origin, '\0')));
    }
    throw Error(std::move(failure));
  }

  const Op& op_;
  Call& call_;
  const GroupInfo& group_info_;
  Guard& guard_;
  std::vector<Fingerprint> fingerprints_;
  std::vector<Details> details_;
};

}  // namespace

Task exact_check(const Op& op, Fingerprint own, Call& call, const GroupInfo& group_info,
                 Guard& guard) {
  ExactCheck check(op, call, group_info, guard);
  co_await check.run(own);
}

}  // namespace ucc_safe
