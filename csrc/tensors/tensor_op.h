// A validated torch call, in terms of the few primitives.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "common/signature.h"
#include "kernels/reduce.h"

namespace ucc_safe {

using Tensors = std::vector<at::Tensor>;

// The inputs or the outputs of a step. Tensors may have any strides; their elements count in
// row-major order.
struct TensorArgs {
  c10::SmallVector<at::Tensor, 1> tensors;
  // The elements for or from each rank: in a tensor each, or one after another in a single tensor.
  // Empty if the side is not divided among ranks.
  std::vector<std::int64_t> counts;
};

// The sides are those of an Op. A call that works in place has only `out`.
struct TensorOp {
  Signature signature;
  TensorArgs in;
  TensorArgs out;
  bool reads_out = false;
  bool writes_out = true;
  int root = 0;  // in the group; of a message, the peer
  at::ScalarType dtype = at::kByte;
  kernels::Reduction reduction;
  double factor = 1;
};

// A coalesced call has several steps.
using TensorOps = c10::SmallVector<TensorOp, 1>;

// Of a call in place, these are its tensors.
inline Tensors outputs_of(const TensorOps& ops) {
  Tensors outputs;
  for (const TensorOp& tensor_op : ops) {
    outputs.insert(outputs.end(), tensor_op.out.tensors.begin(), tensor_op.out.tensors.end());
  }
  return outputs;
}

}  // namespace ucc_safe
