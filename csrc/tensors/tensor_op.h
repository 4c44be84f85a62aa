// A validated torch call, reduced to one of the few kinds in CallKind.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "collectives/op.h"

namespace ucc_safe {

using Tensors = std::vector<at::Tensor>;

// The inputs or the outputs of a TensorOp. Tensors may have any strides; their elements are taken
// in row-major order.
struct TensorArgs {
  c10::SmallVector<at::Tensor, 1> tensors;
  // The number of elements for or from each rank, held in one tensor per rank or back to back in a
  // single tensor. Empty if the argument is not split among ranks.
  std::vector<std::int64_t> counts;
  std::vector<Shape> shapes{};  // as in Op
};

// `in` and `out` are laid out as in Op. An in-place call has only `out`.
struct TensorOp {
  Signature signature;
  TensorArgs in;
  TensorArgs out;
  bool reads_out = false;
  bool writes_out = true;
  int root = 0;  // group rank; for a send or recv, the peer
  at::ScalarType dtype = at::kByte;
  kernels::Reduction reduction;
  double factor = 1;
  SharedMemory shared;
};

// A coalesced call has several ops.
using TensorOps = c10::SmallVector<TensorOp, 1>;

// The size of a collective, as its signatures give it.
inline std::uint64_t total_bytes(const TensorOps& ops) {
  std::uint64_t bytes = 0;
  for (const TensorOp& tensor_op : ops) {
    if (!is_message(tensor_op.signature.kind) &&
        tensor_op.signature.kind != CallKind::SparseAllReduce) {
      bytes += tensor_op.signature.count * c10::elementSize(tensor_op.dtype);
    }
  }
  return bytes;
}

// For an in-place call, these are also its inputs.
inline Tensors outputs_of(const TensorOps& ops) {
  Tensors outputs;
  for (const TensorOp& tensor_op : ops) {
    outputs.insert(outputs.end(), tensor_op.out.tensors.begin(), tensor_op.out.tensors.end());
  }
  return outputs;
}

}  // namespace ucc_safe
