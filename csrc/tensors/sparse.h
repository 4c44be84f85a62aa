// Allreduce of a sparse tensor: every rank gathers all entries, and sums those with equal indices.
#pragma once

#include "collectives/guard.h"
#include "tensors/tensor_op.h"

namespace ucc_safe {

Task sparse_all_reduce(Guard& guard, const TensorOp& tensor_op, int rank, int size);

}  // namespace ucc_safe
