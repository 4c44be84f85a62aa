// A fixed-size description of a call, which is compared across ranks, logged and shown in errors.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "common/operator.h"
#include "common/shape.h"
#include "common/text.h"

namespace ucc_safe {

enum class CallKind : std::uint8_t {
  AllReduce,
  Reduce,
  ReduceScatter,
  Broadcast,
  AllGather,
  Gather,
  Scatter,
  AllToAll,
  Barrier,
  SparseAllReduce,
  Send,
  Recv,
};

constexpr bool is_message(CallKind kind) {
  return kind == CallKind::Send || kind == CallKind::Recv;
}

enum class DeviceKind : std::uint8_t { Cpu, Cuda, Xpu, Other };

// A short name, such as "bfloat16". It has no terminator if it fills the array.
struct DtypeName {
  DtypeName() = default;
  explicit DtypeName(std::string_view name) { name.copy(letters.data(), letters.size()); }
  std::string_view view() const { return {letters.data(), std::ranges::find(letters, '\0')}; }
  bool operator==(const DtypeName&) const = default;

  std::array<char, 16> letters{};
};

struct Signature {
  static constexpr int kNoRank = -1;

  CallKind kind = CallKind::Barrier;
  Operator op = Operator::Sum;  // of a reduction
  DeviceKind device = DeviceKind::Cpu;
  std::uint8_t is_internal = 0;  // ucc_safe made it, so it never matches a call of the program
  std::int32_t rank = kNoRank;   // global: the root, or the other end of a message
  std::uint64_t count = 0;       // elements: one rank's part, or the total of uneven parts
  std::uint64_t layout = 0;      // a digest of uneven parts or of a sparse shape; else 0
  std::uint32_t part = 0;        // a coalesced call has a signature for each of its tensors
  std::uint32_t parts = 1;
  DtypeName dtype;
  Shape shape{};  // of a call that has only one tensor

  bool operator==(const Signature&) const = default;
};

// These are async-signal-safe, and accept any bit pattern.
std::string_view call_name(CallKind kind);
std::string_view operator_name(Operator op);
FixedText<191> describe(const Signature& signature);  // "all_reduce(sum) of 4 x float32"

}  // namespace ucc_safe
