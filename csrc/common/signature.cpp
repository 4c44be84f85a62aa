#include "common/signature.h"

namespace ucc_safe {
namespace {

template <typename Enum, std::size_t Size>
std::string_view name_in(const std::array<const char*, Size>& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < Size ? names[index] : "unknown";
}

bool reduces(CallKind kind) {
  return kind == CallKind::AllReduce || kind == CallKind::Reduce ||
         kind == CallKind::ReduceScatter || kind == CallKind::SparseAllReduce;
}

std::string_view device_name(DeviceKind device) {
  static constexpr std::array kNames{"cpu", "cuda", "xpu", "another device"};
  return name_in(kNames, device);
}

}  // namespace

std::string_view call_name(CallKind kind) {
  static constexpr std::array kNames{
      "all_reduce", "reduce",     "reduce_scatter", "broadcast",         "all_gather", "gather",
      "scatter",    "all_to_all", "barrier",        "sparse all_reduce", "send",       "recv"};
  return name_in(kNames, kind);
}

std::string_view operator_name(Operator op) {
  static constexpr std::array kNames{"sum",  "avg", "product", "min",       "max",
                                     "band", "bor", "bxor",    "premul_sum"};
  return name_in(kNames, op);
}

FixedText<191> describe(const Signature& signature) {
  FixedText<191> text;
  text << (signature.is_internal != 0 ? "ucc_safe's own " : "") << call_name(signature.kind);
  if (signature.kind == CallKind::Barrier) {
    return text;
  }
  if (reduces(signature.kind)) {
    text << "(" << operator_name(signature.op) << ")";
  }
  text << " of " << signature.count << " x " << signature.dtype.view();
  if (signature.device != DeviceKind::Cpu) {
    text << " on " << device_name(signature.device);
  }
  if (signature.layout != 0) {
    text << (signature.kind == CallKind::SparseAllReduce ? " in shape #" : " in uneven parts #")
         << signature.layout % 1'000'000;
  }
  if (signature.kind == CallKind::Send) {
    text << " to peer " << signature.rank;
  } else if (signature.kind == CallKind::Recv && signature.rank == Signature::kNoRank) {
    text << " from any peer";
  } else if (signature.kind == CallKind::Recv) {
    text << " from peer " << signature.rank;
  } else if (signature.rank != Signature::kNoRank) {
    text << " with root " << signature.rank;
  }
  if (signature.parts > 1) {
    text << " (tensor " << signature.part + 1 << " of " << signature.parts << ")";
  }
  return text;
}

}  // namespace ucc_safe
