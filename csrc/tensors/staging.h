// Turns a TensorOp on CPU tensors of any layout into an Op on contiguous memory, and copies back.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include "collectives/op.h"
#include "tensors/tensor_op.h"

namespace ucc_safe {

// Hides our copies from autograd and from the current thread's dispatch modes. They run on any
// thread, and may write to a leaf that requires grad or to a tensor made in inference mode.
struct BelowAutograd {
  at::AutoDispatchBelowADInplaceOrView autograd;
  c10::impl::ExcludeDispatchKeyGuard modes{c10::python_ks};
};

// Whether its memory holds exactly its elements, in order.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

// From its first element to the end of its last.
std::size_t extent_bytes(const at::Tensor& tensor);
ConstBytes extent_of(const at::Tensor& tensor);

// An Op with the right sizes and no memory, for Guard::compare.
Op sizes_only(const TensorOp& tensor_op);

// Whether an op may use memory that an earlier one writes, as with tied weights.
bool ops_overlap(const TensorOps& ops);

// Contiguous tensors are used in place. Other tensors are copied, and so are inputs that an output
// would overwrite too early.
class Staging {
 public:
  // With `snapshot`, everything that the op reads is copied now.
  Staging(const TensorOp& tensor_op, int rank, bool snapshot = false);

  const Op& op() const { return op_; }
  // Throws if an output has moved to other memory meanwhile.
  void copy_back() const;

 private:
  template <typename View>
  void add_parts(const TensorArgs& args, bool reads, bool writes, std::vector<View>& parts);
  void protect_inputs(int rank);

  const TensorOp* tensor_op_;
  std::uint64_t addresses_ = 0;
  bool snapshot_;
  Op op_;
  std::vector<at::Tensor> copies_;
  std::vector<std::pair<const at::Tensor*, at::Tensor>> outputs_;  // each output and its copy
};

}  // namespace ucc_safe
