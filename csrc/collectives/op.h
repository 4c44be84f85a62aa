// A collective over contiguous buffers, which is what an algorithm sees of a torch call.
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
// An input may overlap an output only if both are exactly this rank's own part.
struct Op {
  Signature signature;
  std::vector<ConstBytes> in;
  std::vector<Bytes> out;
  std::size_t element_size = 1;
  int root = 0;  // group rank
  kernels::Reduction reduction;
  double factor = 1;  // this rank's, for PremulSum
};

}  // namespace ucc_safe
