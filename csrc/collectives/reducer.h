// Applies a call's reduction, in the order of sums: by rank within a host, then in a Tree of hosts.
#pragma once

#include "collectives/tree.h"
#include "common/scratch.h"
#include "engines/topology.h"
#include "kernels/reduce.h"

namespace ucc_safe {

// Sizes are measured in the tensor's dtype. Data is `raw` if it has that dtype, and otherwise holds
// partial results, in which half types are float32.
class Reducer {
 public:
  using Sources = std::span<const std::byte* const>;

  // The header holds the factors of PREMUL_SUM. `hosts` lists the sources of reduce_in_order() that
  // belong to each host.
  explicit Reducer(const CallHeader& header, Nodes hosts = {{}})
      : header_(header), hosts_(std::move(hosts)), tree_(static_cast<int>(hosts_.size())) {}

  static kernels::Stage stage(bool is_raw, bool is_last);

  std::size_t widened(std::size_t bytes) const;
  // The most bytes, in whole cache lines, whose partial results fit in `room`.
  std::size_t fitting(std::size_t room) const;

  // Reduces from left to right. Raw sources of a PREMUL_SUM come from this node's ranks, in order.
  void reduce(kernels::Stage stage, Sources sources, std::byte* out, std::size_t bytes) const;
  void reduce_in_order(bool is_raw, Sources sources, std::byte* out, std::size_t bytes);
  // Turns this rank's input into a partial result, and a complete partial result into the output.
  void widen(ConstBytes own, std::byte* partial) const;
  void finish(const std::byte* partial, Bytes out) const;

  kernels::Reduction reduction;

 private:
  struct Tile;

  const std::byte* reduce_subtree(const Tile& tile, Tree::Range hosts, std::byte* spare,
                                  std::byte* out);

  const CallHeader& header_;
  const Nodes hosts_;
  const Tree tree_;
  Scratch partials_;
  std::vector<const std::byte*> of_host_;
};

}  // namespace ucc_safe
