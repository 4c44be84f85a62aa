// What ranks compare before a collective touches any buffer.
#pragma once

#include <span>
#include <vector>

#include "common/error.h"
#include "common/hash.h"
#include "common/signature.h"

namespace ucc_safe {

struct Fingerprint {
  Signature signature;
  std::uint64_t call = 0;  // sequence number in the group
  // Rank i adds pair_digest(i, j, sent to j) and subtracts pair_digest(j, i, expected from j), so
  // the sum over all ranks is zero when every pair agrees.
  std::uint64_t balance = 0;
  // Not compared: each rank uses these to send its own value to the others.
  std::uint64_t longest_part = 0;  // of the parts of a pairwise call, in bytes
  double factor = 1;               // of PremulSum
};

constexpr std::uint64_t pair_digest(int from, int to, std::uint64_t bytes) {
  return mix(mix(mix(mix(0, from), to), bytes), 0);
}

// The calls whose sizes are compared pair by pair.
constexpr bool is_pairwise(CallKind kind) {
  return kind == CallKind::AllToAll || kind == CallKind::Gather || kind == CallKind::Scatter;
}

bool same_call(std::span<const Fingerprint> all);
bool balanced(std::span<const Fingerprint> all);

// A sender and a receiver that disagree on a size, in elements.
struct BadPair {
  int from = -1;  // -1 for none
  int to = -1;
  std::uint64_t sent = 0;
  std::uint64_t expected = 0;
};

// These build the MismatchError. `ranks` maps group ranks to global ranks.
Failure different_calls(std::span<const Fingerprint> all, const std::string& group,
                        const std::vector<int>& ranks);
Failure different_sizes(const Fingerprint& own, std::span<const BadPair> pairs,
                        const std::string& group, const std::vector<int>& ranks);

}  // namespace ucc_safe
