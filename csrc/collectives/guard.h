// Every collective, as rounds of an engine.
#pragma once

#include "bootstrap/store_client.h"
#include "collectives/hierarchical.h"
#include "collectives/op.h"
#include "engines/topology.h"

namespace ucc_safe {

// Data moves in pieces of bounded size. Each element is reduced once, by one rank and in the order
// of ranks, or by all ranks in that same order, so all get the same bits. Every choice below
// follows from agreed facts alone. For one thread at a time.
class Collectives {
 public:
  Collectives(const GroupInfo& group_info, const Topology& topology, bool checks);

  // The Ops that follow belong to this call.
  void begin_call(std::uint64_t number);
  bool was_hierarchical() const { return was_hierarchical_; }

  // Compares fingerprints, runs the Op and confirms it. Throws Error on a mismatch.
  Task run(const Op& op);
  // Only compares. For an Op whose data a device moves: its buffers give sizes and are not touched.
  Task compare(const Op& op);

 private:
  Task checked(const Op& op, bool move_data);
  void prepare_header(const Op& op);
  Task explain_mismatch(const Op& op);
  Task dispatch(const Op& op);

  Task barrier();
  Task reduce_at_once(const Op& op);
  Task reduce_in_chunks(const Op& op);
  Task reduce_scatter(const Op& op);
  Task all_gather(const Op& op);
  Task broadcast_directly(const Op& op);
  Task broadcast_in_shards(const Op& op);
  Task all_to_all(const Op& op);

  // Picks the Shards for so many bytes, and gets the opening out of their way if need be.
  Task choose_shards(std::size_t bytes);
  // Cuts `piece` into nearly equal shares, in inputs_ and outputs_.
  void cut(Bytes chunk);

  const GroupInfo& group_info_;
  const bool checks_;
  Rounds rounds_;
  FlatShards flat_;
  std::optional<HierarchicalShards> hierarchical_;
  Shards* shards_ = &flat_;
  std::uint64_t call_ = 0;
  bool was_hierarchical_ = false;
  CallHeader header_;
  Reducer reducer_;
  std::vector<ConstBytes> inputs_;
  std::vector<Bytes> outputs_;
  Scratch scratch_;
};

}  // namespace ucc_safe
