// Says why ranks are waiting, from their statuses. Arguments are job ranks, and the ranks in a
// Failure are global.
#pragma once

#include "runtime/wait_graph.h"

namespace ucc_safe {

// The ranks whose stacks explain_wait() would show.
std::vector<int> ranks_to_detail(const Statuses& statuses, int rank, const Wait& wait);
// Blames the end of the chain of waits, or else its cycle. The message continues a sentence such as
// "... has waited 120 s: ".
Failure explain_wait(const Statuses& statuses, int rank, const Wait& wait);

// What a rank is told about its waits.
struct Verdict {
  Failure failure;
  std::vector<std::uint64_t> waits;    // the ids of those that must fail; if empty, only a warning
  std::vector<std::uint64_t> calls{};  // of a possible deadlock: each call_id() in its cycle
  std::string remark{};                // why it is only a warning

  void fields(auto& io) { io(failure, waits, calls, remark); }
};

// Whether find_verdicts() could find anything, after a closer look.
bool is_suspicious(const Statuses& statuses);
// Takes two surveys, since one is no snapshot of a single instant. Returns verdicts by rank.
std::map<int, Verdict> find_verdicts(const Statuses& earlier, Statuses later);

}  // namespace ucc_safe
