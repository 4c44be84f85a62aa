// Keeps two parts of a group from both going on through dist.shrink_group.
#pragma once

#include "bootstrap/job.h"

namespace ucc_safe {

// The excluded ranks may be alive behind a partition, and excluding us. So the survivors must
// outnumber those that are not known to be gone and do not back this shrink. A rank's failure
// detector backs the first shrink that it hears of. Throws a PeerError otherwise.
//
// `job_ranks` and `survivors` are the job ranks of the group before and after.
void require_quorum(const Job& job, GroupId group, const GroupInfo& group_info,
                    const std::vector<int>& job_ranks, const std::vector<int>& survivors,
                    Seconds timeout, const CancelCheck& cancel_check);

}  // namespace ucc_safe
