#include "tensors/cpu_engines.h"

#include "engines/gloo/gloo_engine.h"
#include "engines/shm/shm_engine.h"
#include "engines/ucc/ucc_engine.h"

namespace ucc_safe {
namespace {

std::vector<Candidate> candidates_among(const std::vector<std::string>& names) {
  const std::array<Candidate, 4> known{{
      {"shm", "shm", make_shm_engine},
      {"ucc", "ucc", make_ucc_engine},
      {"ucc", "ucc over tcp", make_ucc_engine_over_tcp},
      {"gloo", "gloo", make_gloo_engine},
  }};
  std::vector<Candidate> candidates;
  for (const std::string& name : names) {
    std::ranges::copy_if(known, std::back_inserter(candidates),
                         [&](const Candidate& one) { return one.name == name; });
  }
  return candidates;
}

}  // namespace

bool names_cpu_engine(const Settings& settings) {
  return !candidates_among(settings.engines).empty();
}

std::vector<Candidate> engine_candidates(const Settings& settings) {
  return candidates_among(names_cpu_engine(settings) ? settings.engines
                                                     : split_list("shm,ucc,gloo"));
}

}  // namespace ucc_safe
