// What an algorithm works with. A group has one, which it reuses for every call.
#pragma once

#include "collectives/hierarchical.h"

namespace ucc_safe {

// Below this, another round costs more than the bytes that it saves.
inline constexpr std::size_t kMinShardedBytes = 32 * kKiB;

// For one thread at a time.
struct Workspace {
  Workspace(const GroupInfo& group_info, const Topology& topology);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  Task barrier();
  // Sets `shards` for a call of this size. The hierarchical ones start within a node, so the call
  // is first compared in a round of its own.
  Task choose_shards(std::size_t bytes);
  // Splits `chunk` into nearly equal shards, in `inputs` and `outputs`.
  void split(Bytes chunk);

  Rounds rounds;  // among all ranks
  CallHeader header;
  Reducer reducer;
  FlatShards flat;
  std::optional<HierarchicalShards> hierarchical;
  Shards* shards = &flat;
  bool was_hierarchical = false;
  std::vector<ConstBytes> inputs;
  std::vector<Bytes> outputs;
  Scratch scratch;
};

}  // namespace ucc_safe
