#include "tensors/cpu_engines.h"

#include "engines/gloo/gloo_engine.h"
#include "engines/shm/shm_engine.h"
#include "engines/ucc/ucc_engine.h"

namespace ucc_safe {
namespace {

std::vector<EngineFactory> factories_among(const std::vector<std::string>& names) {
  const std::array<EngineFactory, 5> known{{
      {"shm", "shm", make_shm_engine},
      {"ucc", "ucc with sharp", make_ucc_engine_with_sharp},
      {"ucc", "ucc", make_ucc_engine},
      {"ucc", "ucc over tcp", make_ucc_engine_over_tcp},
      {"gloo", "gloo", make_gloo_engine},
  }};
  std::vector<EngineFactory> factories;
  for (const std::string& name : names) {
    std::ranges::copy_if(known, std::back_inserter(factories),
                         [&](const EngineFactory& one) { return one.name == name; });
  }
  return factories;
}

}  // namespace

bool names_cpu_engine(const Settings& settings) {
  return !factories_among(settings.engines).empty();
}

std::vector<EngineFactory> engine_factories(const Settings& settings) {
  return factories_among(names_cpu_engine(settings) ? settings.engines
                                                    : split_list("shm,ucc,gloo"));
}

}  // namespace ucc_safe
