// Replaces this folder's other sources in a build without UCC.
#include "common/error.h"
#include "engines/ucc/ucc_engine.h"

namespace ucc_safe {
namespace {

[[noreturn]] void decline() { throw EngineError("ucc_safe was built with UCC_SAFE_WITH_UCC=OFF"); }

}  // namespace

EngineResult make_ucc_engine(const EngineSetup& /*setup*/) { decline(); }
EngineResult make_ucc_engine_with_sharp(const EngineSetup& setup) {
  return setup.job.settings().sharp ? make_ucc_engine(setup) : EngineResult();
}

// Ranks that were built with UCC expect this vote.
EngineResult make_ucc_engine_over_tcp(const EngineSetup& setup) {
  return setup.vote.any(false) ? make_ucc_engine(setup) : EngineResult();
}

std::shared_ptr<Transport> make_ucc_transport(const EngineSetup& /*setup*/, bool /*is_cuda*/) {
  decline();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param)
void locate_ucc(std::vector<std::string> /*paths*/) {}

std::map<std::string, std::string> describe_ucc() { decline(); }

}  // namespace ucc_safe
