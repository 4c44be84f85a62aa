// Who is at fault when ranks disagree, and how that is shown.
#pragma once

#include <string>
#include <vector>

#include "common/error.h"

namespace ucc_safe {

struct RankValue {
  int rank = 0;
  std::string text;  // ranks with equal texts agree
};

// Blames those outside the largest set that agrees; everyone if no set is the largest. The message
// is `headline` and a line for each side.
Failure describe_mismatch(Failure::Kind kind, const std::string& headline,
                          const std::vector<RankValue>& rank_values);

}  // namespace ucc_safe
