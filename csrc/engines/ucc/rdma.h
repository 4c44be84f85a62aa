// Compares the RDMA ports that the kernel has with those that UCX opened.
#pragma once

#include <string>
#include <vector>

namespace ucc_safe::ucc {

std::vector<std::string> rdma_ports();  // such as "mlx5_0:1"

// `transports` are those of a UCX context, such as "rc_mlx5/mlx5_0:1" and "tcp/eth0".
bool uses_rdma(const std::vector<std::string>& transports);

// Says which ports should carry data and will not, and why. Empty if there are none.
std::string describe_unused_ports(const std::vector<std::string>& transports);

}  // namespace ucc_safe::ucc
