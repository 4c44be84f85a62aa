// Puts messages on the communicator of their pair.
#pragma once

#include "device/device_context.h"

namespace ucc_safe {

// Has `job` run on the pair's thread, with the pair's stream current. An error fails the group.
void post_to_pair(const std::shared_ptr<DeviceContext>& context, CallKind kind, int peer,
                  std::function<void(PairCommunicator&)> job);

// For such a job. It blocks until the peer has done the same.
void connect_pair(DeviceContext& context, PairCommunicator& pair, CallKind kind, int peer);

// Launches `flat` behind the current stream, and has the context watch it. The caller holds the
// pair's launch_mutex. With a `ticket`, the kernel waits for that.
void launch_on_pair(DeviceContext& context, PairCommunicator& pair, FlatCall flat,
                    const PendingWorkPtr& work, Gate::Ticket ticket = {});

}  // namespace ucc_safe
