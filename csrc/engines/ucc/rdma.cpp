#include "engines/ucc/rdma.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <map>

#include "common/text.h"

namespace ucc_safe::ucc {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCards = "/sys/class/infiniband";
constexpr std::size_t kLongestList = 200;

std::vector<std::string> rdma_ports() {
  std::vector<std::string> ports;
  std::error_code absent;
  for (const auto& card : fs::directory_iterator(kCards, absent)) {
    for (const auto& port : fs::directory_iterator(card.path() / "ports", absent)) {
      ports.push_back(cat(card.path().filename().string(), ":", port.path().filename().string()));
    }
  }
  std::ranges::sort(ports);
  return ports;
}

bool is_active(const std::string& port) {
  const std::size_t colon = port.rfind(':');
  std::string state;  // such as "4: ACTIVE"
  std::getline(std::ifstream(cat(kCards, "/", port.substr(0, colon), "/ports/",
                                 port.substr(colon + 1), "/state")),
               state);
  return state.ends_with("ACTIVE");
}

bool can_open_a_card() {
  std::error_code absent;
  return std::ranges::any_of(fs::directory_iterator("/dev/infiniband", absent),
                             [](const fs::path& file) {
                               return file.filename().string().starts_with("uverbs") &&
                                      access(file.c_str(), R_OK | W_OK) == 0;
                             });
}

// The variable by which the user narrows UCX's choice, with its value.
std::string users_selection() {
  for (const char* name : {"UCC_NET_DEVICES", "UCX_NET_DEVICES", "UCX_TLS"}) {
    if (const std::string value = trim(environment(name)); !value.empty() && value != "all") {
      return cat(name, "=", clip(value, kLongestList));
    }
  }
  return "";
}

std::string why_unused(const std::string& port) {
  if (!is_active(port)) {
    return "the link is not active";
  }
  if (!can_open_a_card()) {
    return "this process cannot open /dev/infiniband/uverbs*; a container must be given them";
  }
  if (const std::string selection = users_selection(); !selection.empty()) {
    return cat("UCX did not choose it under ", selection);
  }
  return "UCX could not open it; UCC_SAFE_LOG=debug with UCX_LOG_LEVEL=debug shows why";
}

}  // namespace

std::vector<std::string> usable_rdma_ports() {
  std::vector<std::string> ports = filtered(rdma_ports(), is_active);
  ports.resize(std::min(ports.size(), kMostDevices - 1));
  return ports;
}

// A transport that we do not know counts, since RDMA calls for more care after a failure.
bool uses_rdma(const std::vector<std::string>& transports) {
  const auto others = split_list("tcp,self,posix,sysv,cma,knem,xpmem,cuda,gdr,rocm,ze");
  return std::ranges::any_of(transports, [&](const std::string& transport) {
    return !contains(others, transport.substr(0, transport.find_first_of("_/")));
  });
}

std::string describe_unused_ports(const std::vector<std::string>& transports) {
  const bool uses_some = uses_rdma(transports);
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const std::string& port : rdma_ports()) {
    const bool is_used = std::ranges::any_of(
        transports, [&](const std::string& transport) { return transport.ends_with("/" + port); });
    // Beside a working port, one without a cable or one that the user left out is no surprise.
    if (!is_used && (!uses_some || (is_active(port) && users_selection().empty()))) {
      by_reason[why_unused(port)].push_back(port);
    }
  }
  const auto describe = [](const auto& entry) {
    return cat(clip(join(entry.second, ", "), kLongestList), " (", entry.first, ")");
  };
  return join(transformed(by_reason, describe), "; ");
}

}  // namespace ucc_safe::ucc
