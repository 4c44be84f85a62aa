#include "engines/fingerprint.h"

namespace ucc_safe {
namespace {

Signature exact_part(Signature signature) {
  signature.count = is_pairwise(signature.kind) ? 0 : signature.count;
  signature.shape = {};
  return signature;
}

// A value that equals its type's default fits any other.
template <typename Field>
bool same_where_set(Fingerprints all, Field field) {
  using Value = decltype(field(all[0]));
  Value first{};
  return std::ranges::all_of(all, [&](const Fingerprint& one) {
    first = first == Value() ? field(one) : first;
    return field(one) == Value() || field(one) == first;
  });
}

}  // namespace

bool same_fields(const Fingerprint& a, const Fingerprint& b) {
  return a.call == b.call && exact_part(a.signature) == exact_part(b.signature);
}

bool same_shapes(Fingerprints all) {
  return same_where_set(all, [](const Fingerprint& one) { return one.signature.shape; });
}

bool same_layers(Fingerprints all) {
  return same_where_set(all, [](const Fingerprint& one) { return one.layer; });
}

bool same_call(Fingerprints all) {
  return std::ranges::all_of(all.subspan(1), [&](auto& one) { return same_fields(one, all[0]); }) &&
         same_shapes(all) && same_layers(all);
}

bool balanced(Fingerprints all) {
  std::uint64_t total = 0;
  for (const Fingerprint& one : all) {
    total += one.balance;
  }
  return total == 0;
}

bool may_race(Fingerprints all) {
  return std::ranges::any_of(all, &Fingerprint::may_race) && !all_equal(all, &Fingerprint::stack);
}

void Summary::merge(const Summary& other) {
  const Fingerprint& theirs = other.common;
  const std::array both{common, theirs};
  differs = differs != 0 || other.differs != 0 || !same_call(both) ||
            common.callback != theirs.callback ||
            (common.shares_memory != 0 && theirs.shares_memory != 0);
  stacks_differ = stacks_differ != 0 || other.stacks_differ != 0 || common.stack != theirs.stack;
  common.signature.shape =
      common.signature.shape.is_flat() ? theirs.signature.shape : common.signature.shape;
  common.layer = common.layer == 0 ? theirs.layer : common.layer;
  common.balance += theirs.balance;
  common.may_race |= theirs.may_race;
  common.shares_memory |= theirs.shares_memory;
}

bool Summary::agrees() const {
  return differs == 0 && common.balance == 0 && (common.may_race == 0 || stacks_differ == 0);
}

bool agree(Fingerprints all) {
  Summary summary{all[0]};
  for (const Fingerprint& one : all.subspan(1)) {
    summary.merge({one});
  }
  return summary.agrees();
}

}  // namespace ucc_safe
