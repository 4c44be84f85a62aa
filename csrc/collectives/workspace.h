// The state and buffers that algorithms use. Each group has one, and reuses it for every call.
#pragma once

#include "collectives/hierarchical.h"

namespace ucc_safe {

// Below this, another round costs more than the bytes that it saves.
inline constexpr std::size_t kMinShardedBytes = 32 * kKiB;

// Used by one thread at a time.
struct Workspace {
  Workspace(const GroupInfo& group_info, const Topology& topology);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  Task barrier();
  // Sets `shards` for a call of this size. Hierarchical shards start with a round within the node,
  // so the check first gets a round of its own among all ranks.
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
