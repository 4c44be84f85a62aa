#include "tensors/cpu_engines.h"

#include "engines/gloo/gloo_engine.h"
#include "engines/shm/shm_engine.h"
#include "engines/ucc/ucc_engine.h"

namespace ucc_safe {
namespace {

// In the default order.
std::vector<EngineFactory> all_factories() {
  return {
      {"shm", "shm", make_shm_engine},    {"ucc", "ucc with sharp", make_ucc_engine_with_sharp},
      {"ucc", "ucc", make_ucc_engine},    {"ucc", "ucc over tcp", make_ucc_engine_over_tcp},
      {"gloo", "gloo", make_gloo_engine},
  };
}

std::vector<EngineFactory> named_factories(const Settings& settings) {
  std::vector<EngineFactory> factories;
  for (const std::string& name : settings.engines) {
    std::ranges::copy_if(all_factories(), std::back_inserter(factories),
                         [&](const EngineFactory& one) { return one.name == name; });
  }
  return factories;
}

}  // namespace

bool names_cpu_engine(const Settings& settings) { return !named_factories(settings).empty(); }

std::vector<EngineFactory> engine_factories(const Settings& settings) {
  return names_cpu_engine(settings) ? named_factories(settings) : all_factories();
}

}  // namespace ucc_safe
