// What ranks compare before a collective touches any buffer.
#pragma once

#include <span>

#include "common/hash.h"
#include "common/signature.h"

namespace ucc_safe {

struct Fingerprint {
  Signature signature;
  std::uint64_t call = 0;  // sequence number in the group
  // Rank i adds pair_digest(i, j, sent to j) and subtracts pair_digest(j, i, expected from j), for
  // sizes and for shapes. So the sum over all ranks is zero when every pair agrees.
  std::uint64_t balance = 0;
  std::uint32_t layer = 0;         // see CallOrigin
  std::uint32_t stack = 0;         // likewise, or 0 if the call has not been located
  std::uint8_t may_race = 0;       // the callback of an earlier call may make a collective too
  std::uint8_t shares_memory = 0;  // other processes may map this call's tensors
  std::uint32_t callback = 0;      // see CallOrigin
  // Not compared: each rank uses these to send its own value to the others.
  std::uint64_t longest_part = 0;  // of the parts of a pairwise call, in bytes
  double factor = 1;               // of PremulSum
};

using Fingerprints = std::span<const Fingerprint>;

constexpr std::uint64_t pair_digest(int from, int to, std::uint64_t value) {
  return mix(mix(mix(mix(0, from), to), value), 0);
}

// The calls whose sizes are compared pair by pair.
constexpr bool is_pairwise(CallKind kind) {
  return kind == CallKind::AllToAll || kind == CallKind::Gather || kind == CallKind::Scatter;
}

// Compares what must be exactly equal.
bool same_fields(const Fingerprint& a, const Fingerprint& b);
// These two overlook ranks that are flat, or have no layer.
bool same_shapes(Fingerprints all);
bool same_layers(Fingerprints all);
bool same_call(Fingerprints all);  // all of the above

bool balanced(Fingerprints all);
// Whether ranks may have put a callback's call and another thread's in different orders.
bool may_race(Fingerprints all);

// What the fingerprints of some ranks have in common. Its size does not depend on their number, and
// summaries may be merged in any order.
struct Summary {
  void merge(const Summary& other);
  // Whether the call can go on without an exact check.
  bool agrees() const;

  Fingerprint common;
  std::uint8_t differs = 0;
  std::uint8_t stacks_differ = 0;
};

bool agree(Fingerprints all);

}  // namespace ucc_safe
