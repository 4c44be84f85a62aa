// A collective over contiguous buffers, which is what an algorithm sees of a torch call.
#pragma once

#include <vector>

#include "common/bytes.h"
#include "engines/fingerprint.h"
#include "kernels/reduce.h"

namespace ucc_safe {

// The parts of a call's tensors that other processes may map too.
struct SharedMemory {
  struct Range {
    std::uint64_t file = 0;  // a digest of the kernel, the device and the inode
    std::uint64_t offset = 0;
    std::uint64_t size = 0;

    bool overlaps(const Range& other) const {
      return file == other.file && offset < other.offset + other.size &&
             other.offset < offset + size;
    }
  };

  Range read;
  Range written;

  bool empty() const { return read.size == 0 && written.size == 0; }
};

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
  // The shapes of the parts for and from each rank. One entry stands for all ranks, and none for
  // flat parts.
  std::vector<Shape> in_shapes{};
  std::vector<Shape> out_shapes{};
  SharedMemory shared{};

  bool gets_result(int rank) const { return signature.kind != CallKind::Reduce || rank == root; }

  // A broadcast is an allgather in which only the root has a part.
  Bytes gathered_part(int rank) const {
    return signature.kind != CallKind::Broadcast ? out[rank] : rank == root ? out[0] : Bytes();
  }
  ConstBytes gathered_input(int self) const {
    return signature.kind != CallKind::Broadcast ? in[0] : gathered_part(self);
  }

  Shape shape_sent(int rank) const { return shape_of(in_shapes, in, rank); }
  Shape shape_expected(int rank) const { return shape_of(out_shapes, out, rank); }

 private:
  Shape shape_of(const std::vector<Shape>& shapes, const auto& parts, int rank) const {
    const bool is_absent = is_pairwise(signature.kind) && parts[rank].empty();
    return shapes.empty() || is_absent ? Shape() : shapes[shapes.size() == 1 ? 0 : rank];
  }
};

}  // namespace ucc_safe
