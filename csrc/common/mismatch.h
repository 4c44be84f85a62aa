// Builds the error for ranks that disagree on a value.
#pragma once

#include <string>
#include <vector>

#include "common/error.h"

namespace ucc_safe {

struct RankValue {
  int rank = 0;
  std::string text;  // ranks with equal texts agree
};

// Blames the ranks outside the largest set that agrees, or all ranks if there is a tie. The message
// is `headline`, then one line for each distinct value.
Failure describe_mismatch(Failure::Kind kind, const std::string& headline,
                          const std::vector<RankValue>& rank_values);

}  // namespace ucc_safe
