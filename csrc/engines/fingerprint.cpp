#include "engines/fingerprint.h"

#include <map>

#include "common/mismatch.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kPairsShown = 8;

Signature compared_part(Signature signature) {
  signature.count = is_pairwise(signature.kind) ? 0 : signature.count;
  return signature;
}

bool same(const Fingerprint& a, const Fingerprint& b) {
  return a.call == b.call && compared_part(a.signature) == compared_part(b.signature);
}

std::string headline(std::uint64_t call, const std::string& group) {
  return cat("ranks disagree on call ", call, " of group \"", group, "\"");
}

}  // namespace

bool same_call(std::span<const Fingerprint> all) {
  return std::ranges::all_of(all, [&](const Fingerprint& one) { return same(one, all[0]); });
}

bool balanced(std::span<const Fingerprint> all) {
  std::uint64_t total = 0;
  for (const Fingerprint& one : all) {
    total += one.balance;
  }
  return total == 0;
}

Failure different_calls(std::span<const Fingerprint> all, const std::string& group,
                        const std::vector<int>& ranks) {
  std::vector<RankValue> rank_values;
  for (std::size_t i = 0; i < all.size(); ++i) {
    // Ranks that agree must get the same text, even if their pairwise counts differ.
    const Fingerprint& first =
        *std::ranges::find_if(all, [&](auto& one) { return same(one, all[i]); });
    rank_values.push_back(
        {ranks[i], cat(describe(first.signature).view(),
                       first.call == all[0].call ? "" : cat(" as call ", first.call))});
  }
  return describe_mismatch(Failure::Kind::Mismatch, headline(all[0].call, group), rank_values);
}

Failure different_sizes(const Fingerprint& own, std::span<const BadPair> pairs,
                        const std::string& group, const std::vector<int>& ranks) {
  Failure failure{Failure::Kind::Mismatch, {}, headline(own.call, group)};
  std::map<int, std::size_t> pairs_by_rank;
  std::size_t count = 0;
  for (const BadPair& pair : pairs) {
    if (pair.from < 0 || pair.to < 0 || std::max(pair.from, pair.to) >= std::ssize(ranks)) {
      continue;
    }
    ++pairs_by_rank[ranks[pair.from]];
    pairs_by_rank[ranks[pair.to]] += pair.to == pair.from ? 0 : 1;
    if (++count <= kPairsShown) {
      failure.message += cat("\n  ", call_name(own.signature.kind), ": rank ", ranks[pair.from],
                             " sends ", pair.sent, " x ", own.signature.dtype.view(), " to rank ",
                             ranks[pair.to], ", which expects ", pair.expected);
    }
  }
  // Blame the ranks that are in every bad pair. If there is none, blame all that are in any.
  const bool has_common_rank =
      std::ranges::any_of(pairs_by_rank, [&](auto& e) { return e.second == count; });
  for (const auto& [rank, times] : pairs_by_rank) {
    if (!has_common_rank || times == count) {
      failure.ranks.push_back(rank);
    }
  }
  return failure;
}

}  // namespace ucc_safe
