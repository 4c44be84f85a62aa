// Who is at fault when ranks disagree, and how that is shown.
#pragma once

#include <string>
#include <vector>

#include "common/error.h"

namespace ucc_safe {

struct Stance {
  int rank = 0;
  std::string text;  // ranks with equal texts agree
};

// Blames those outside the largest set that agrees; everyone if no set is the largest. The message
// is `headline` and a line for each side.
Failure disagreement(Failure::Kind kind, const std::string& headline,
                     const std::vector<Stance>& stances);

}  // namespace ucc_safe
