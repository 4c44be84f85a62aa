#include "tensors/nonfinite.h"

#include <ATen/ATen.h>

#include <cmath>

#include "tensors/interpreter.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

constexpr std::int64_t kElementsAtOnce = 1 << 20;
constexpr std::size_t kNonfiniteRanksShown = 8;

// The first value in a rank's inputs that is not finite.
struct Nonfinite {
  double value = 0;          // 0 if there is none
  std::int64_t index = 0;    // in row-major order
  std::int64_t tensor = -1;  // which input, if there are several
};

Nonfinite scan(const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  // Packed floats of four bits have no such values.
  if (!(tensor.is_floating_point() || tensor.is_complex()) || dtype == at::kFloat4_e2m1fn_x2) {
    return {};
  }
  const at::Tensor flat = (tensor.is_sparse() ? tensor._values() : tensor).reshape(-1);
  const bool is_narrow = tensor.is_floating_point() && flat.element_size() < 4;
  for (std::int64_t start = 0; start < flat.numel(); start += kElementsAtOnce) {
    at::Tensor part = flat.slice(0, start, start + kElementsAtOnce);
    part = is_narrow ? part.to(at::kFloat) : part;
    // The sum is much faster than a test of each element, but may overflow.
    const at::Tensor bad =
        part.sum().isfinite().item<bool>() ? at::Tensor() : part.isfinite().logical_not().nonzero();
    if (bad.defined() && bad.numel() > 0) {
      const auto index = bad[0].item<std::int64_t>();
      const c10::complex<double> value = part[index].item().toComplexDouble();
      return {std::isfinite(value.real()) ? value.imag() : value.real(), start + index};
    }
  }
  return {};
}

std::string describe_nonfinite(const Nonfinite& found) {
  return cat(std::isnan(found.value) ? "NaN" : cat(found.value), " at index ", found.index,
             found.tensor < 0 ? "" : cat(" of tensor ", found.tensor));
}

Nonfinite find_nonfinite(const TensorOps& ops) {
  const BelowAutograd guard;
  std::vector<const at::Tensor*> inputs;
  for (const TensorOp& tensor_op : ops) {
    for (const at::Tensor& tensor : (tensor_op.reads_out ? tensor_op.out : tensor_op.in).tensors) {
      inputs.push_back(&tensor);
    }
  }
  for (std::int64_t i = 0; i < std::ssize(inputs); ++i) {
    if (Nonfinite found = scan(*inputs[i]); !std::isfinite(found.value)) {
      found.tensor = inputs.size() > 1 ? i : -1;
      return found;
    }
  }
  return {};
}

Task share_findings(Guard& guard, const TensorOps& ops, const GroupInfo& group_info,
                    Nonfinite own) {
  for (const TensorOp& tensor_op : ops) {
    const Op sizes = sizes_only(tensor_op);
    co_await guard.compare(sizes);
  }
  std::vector<Nonfinite> all(group_info.size());
  Op gather;
  gather.signature.kind = CallKind::AllGather;
  gather.signature.count = sizeof own;
  gather.in = {bytes_of(own)};
  for (Nonfinite& found : all) {
    gather.out.emplace_back(std::as_writable_bytes(std::span(&found, 1)));
  }
  co_await guard.run(gather);

  Failure failure;
  for (int rank = 0; rank < group_info.size(); ++rank) {
    if (!std::isfinite(all[rank].value)) {
      failure.ranks.push_back(group_info.ranks[rank]);
      if (failure.ranks.size() <= kNonfiniteRanksShown) {
        failure.message +=
            cat("\n  rank ", group_info.ranks[rank], " has ", describe_nonfinite(all[rank]));
      }
    }
  }
  if (!failure.ranks.empty()) {
    std::ranges::sort(failure.ranks);
    failure.message =
        cat(name_ranks(failure.ranks), " brought a value that is not finite", failure.message);
    throw Refusal(failure);
  }
}

// Scans on the calling thread, since the progress thread must not call a device.
class NonfiniteCheck final : public Call {
 public:
  NonfiniteCheck(const TensorOps& ops, const GroupInfo& group_info)
      : ops_(ops), group_info_(group_info), own_(find_nonfinite(ops)) {
    signature = ops.front().signature;
  }

 private:
  Task run(Guard& guard) override { return share_findings(guard, ops_, group_info_, own_); }

  const TensorOps& ops_;
  const GroupInfo& group_info_;
  const Nonfinite own_;
};

}  // namespace

Task refuse_nonfinite(Guard& guard, const TensorOps& ops, const GroupInfo& group_info) {
  return share_findings(guard, ops, group_info, find_nonfinite(ops));
}

void check_finite_on_device(Group& group, const TensorOps& ops, Seconds timeout) {
  const auto call = std::make_shared<NonfiniteCheck>(ops, group.group_info());
  call->timeout = timeout;
  group.run(call, python::check_signals);
  if (call->failure()) {
    throw Error(*call->failure());
  }
}

}  // namespace ucc_safe
