// The state of a group whose ranks all share memory, and the steps that its algorithms have in
// common.
#pragma once

#include "bootstrap/store_client.h"
#include "collectives/reducer.h"
#include "engines/rounds.h"

namespace ucc_safe {

// Used by one thread at a time.
struct Workspace {
  Workspace(const GroupInfo& group_info, const Topology& topology);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  // Reduces `inputs[this rank]` of all ranks into `out`, which may be that input itself.
  Task reduce_shards(std::byte* out);
  // Copies each rank's `own` into `outputs[that rank]` on all ranks.
  Task gather_shards(ConstBytes own);

  Rounds rounds;
  CallHeader header;
  Reducer reducer{header};
  std::vector<ConstBytes> inputs;
  std::vector<Bytes> outputs;
  Scratch scratch;
};

}  // namespace ucc_safe
