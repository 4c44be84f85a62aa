// The last resort for CPU tensors: torch's own Gloo group moves the bytes.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "engines/factory.h"

namespace ucc_safe {

EngineResult make_gloo_engine(const EngineSetup& setup);

// Defined in python/, because only Python can construct torch's Gloo backend. Throws EngineError.
namespace python {
c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const std::string& address);
}

}  // namespace ucc_safe
