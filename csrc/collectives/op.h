// A collective over contiguous buffers: all that is left of a torch call after lowering.
#pragma once

#include <vector>

#include "common/bytes.h"
#include "common/signature.h"
#include "kernels/reduce.h"

namespace ucc_safe {

// | kind                       | in                    | out                     |
// | -------------------------- | --------------------- | ----------------------- |
// | AllReduce, Reduce          |                       | one, used in place      |
// | Broadcast                  |                       | one, used in place      |
// | ReduceScatter              | a part for each rank  | one                     |
// | AllGather, SparseAllReduce | one                   | a part from each rank   |
// | AllToAll, Gather, Scatter  | a part for each rank  | a part from each rank   |
// | Barrier                    |                       |                         |
//
// An input and an output overlap only where this rank's own part is exactly the same in both.
struct Op {
  Signature signature;
  std::vector<ConstBytes> in;
  std::vector<Bytes> out;
  std::size_t element_size = 1;
  int root = 0;  // in the group
  kernels::Reduction reduction;
  double factor = 1;  // this rank's, for PremulSum
};

}  // namespace ucc_safe
