// The engine that moves bytes with UCC.
#pragma once

#include "engines/factory.h"

namespace ucc_safe {

// UCC on all network devices; with SHARP too, if the settings ask for it; and on TCP over the
// probed interface, if that differs from all devices on some rank.
EngineResult make_ucc_engine(const EngineSetup& setup);
EngineResult make_ucc_engine_with_sharp(const EngineSetup& setup);
EngineResult make_ucc_engine_over_tcp(const EngineSetup& setup);

// For CUDA memory, or for a device whose memory the host can address. It follows the rules of
// EngineFactory::make, and must be called on a thread that uses the device.
std::shared_ptr<Transport> make_ucc_transport(const EngineSetup& setup, bool is_cuda);

// The paths of libucs, libuct, libucp and libucc, in that order.
void locate_ucc(std::vector<std::string> paths);

// Versions, paths and UCX's list of transports and devices. Throws EngineError.
std::map<std::string, std::string> describe_ucc();

}  // namespace ucc_safe
