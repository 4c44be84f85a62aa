#include "bootstrap/quorum.h"

#include "common/doorbell.h"

namespace ucc_safe {

void require_quorum(const Job& job, GroupId group, const GroupInfo& group_info,
                    const std::vector<int>& job_ranks, const std::vector<int>& survivors,
                    Seconds timeout, const CancelCheck& cancel_check) {
  MembershipView& view = job.view();
  const ShrinkProposal proposal{group, survivors};
  const auto refuse = [&](const std::vector<int>& ranks, const std::string& reason) {
    return Error(Failure::Kind::Peer, ranks,
                 cat("cannot shrink group \"", group_info.name, "\": ", name_ranks(ranks), reason));
  };
  if (view.peer_states().contains(job.self()) || !view.back_shrink(proposal)) {
    throw refuse({group_info.own_global_rank()}, " is this process, which others have excluded");
  }
  std::vector<int> rivals;
  bool may_get_answers = false;
  const auto has_quorum = [&] {
    const auto peer_states = view.peer_states();
    const auto answers = view.notices<ShrinkAnswer>(proposal.id());
    rivals.clear();
    may_get_answers = false;
    for (int rank = 0; rank < group_info.size(); ++rank) {
      const auto state = peer_states.find(job_ranks[rank]);
      const auto answer = answers.find(job_ranks[rank]);
      const bool is_present = state == peer_states.end();
      if (!contains(survivors, job_ranks[rank]) &&
          (answer == answers.end() || !answer->second.value.backs) &&
          (is_present || state->second.value.kind == PeerState::Kind::Unreachable)) {
        rivals.push_back(group_info.ranks[rank]);
        may_get_answers = may_get_answers || (is_present && answer == answers.end());
      }
    }
    return survivors.size() > rivals.size();
  };
  view.announce(group, proposal);  // also tells the excluded not to go on by themselves
  Stopwatch waited;
  poll_until([&] { return has_quorum() || !may_get_answers || waited.elapsed() > timeout; },
             cancel_check);
  if (survivors.size() <= rivals.size()) {
    throw refuse(rivals, cat(" may be going on without us, and ", survivors.size(), " of ",
                             survivors.size() + rivals.size(),
                             " is no majority. If no other part of the job goes on, call "
                             "ucc_safe.shrink(allow_minority=True)."));
  }
}

}  // namespace ucc_safe
