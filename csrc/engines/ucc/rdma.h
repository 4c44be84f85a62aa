// Compares the RDMA ports that the kernel has with those that UCX opened.
#pragma once

#include <string>
#include <vector>

namespace ucc_safe::ucc {

inline constexpr std::size_t kMostDevices = 64;  // UCX aborts on a longer list

// The active ports, such as "mlx5_0:1", as far as they fit in a list beside one interface.
std::vector<std::string> usable_rdma_ports();

// `transports` are those of a UCX context, such as "rc_mlx5/mlx5_0:1" and "tcp/eth0".
bool uses_rdma(const std::vector<std::string>& transports);

// Says which ports should carry data and will not, and why. Empty if there are none.
std::string describe_unused_ports(const std::vector<std::string>& transports);

}  // namespace ucc_safe::ucc
