#include "engines/ucc/config.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <mutex>

#include "common/address.h"
#include "common/error.h"
#include "common/log.h"
#include "common/scope_exit.h"
#include "common/text.h"
#include "engines/ucc/log_hook.h"
#include "engines/ucc/rdma.h"

namespace ucc_safe::ucc {
namespace {

// These transports let a peer access a buffer after its call has failed, and hide the peer's death.
constexpr const char* kCrossProcessCopies = "cma,knem,xpmem";
// In shared memory, a sender killed in mid-write blocks all other senders. So the Worker, which
// outlives failed groups, avoids these.
constexpr const char* kSharedMemory = "cma,knem,xpmem,posix,sysv";

// Removes the `forbidden` transports from a value of UCX_TLS.
std::string restrict_transports(const std::string& wanted,
                                const std::vector<std::string>& forbidden) {
  const std::string list = lower(trim(wanted));
  std::vector<std::string> names = split_list(list.substr(list.starts_with('^') ? 1 : 0));
  if (names.empty() || list.starts_with('^') || contains(names, "all")) {
    names = list.starts_with('^') ? names : std::vector<std::string>();
    names.insert(names.end(), forbidden.begin(), forbidden.end());
    return "^" + join(names, ",");
  }
  if (std::erase_if(names, [](const std::string& name) {
        return name == "sm" || name == "shm" || name == "mm";
      }) > 0) {
    names.insert(names.end(), {"posix", "sysv"});
  }
  const auto removed =
      std::erase_if(names, [&](const std::string& name) { return contains(forbidden, name); });
  if (removed > 0 && !contains(names, "tcp") && !contains(names, "posix") &&
      !contains(names, "sysv")) {
    names.emplace_back("tcp");  // replaces the removed transports
  }
  return join(names, ",");
}

bool allows_sysv() {
  const std::string list = restrict_transports(environment("UCX_TLS"), {});
  const auto names = split_list(list.substr(list.starts_with('^') ? 1 : 0));
  const bool is_named = std::ranges::any_of(split_list("sysv,sm,shm,mm"),
                                            [&](auto& name) { return contains(names, name); });
  return is_named != list.starts_with('^');
}

// Formats `pairs` as a UCX configuration file. `prefix` may be empty.
std::string as_lines(const std::string& prefix, const Pairs& pairs) {
  std::string text;
  for (const auto& [name, value] : pairs) {
    text += cat(prefix, name, "=", value, "\n");
  }
  return text;
}

// Environment variables still override these settings.
void register_settings(const std::string& lines) {
  const UniqueFd file([] { return memfd_create("ucx.conf", MFD_CLOEXEC); });
  check_system(file.get(), "memfd_create");
  write_all(file.get(), lines);
  library().ucs_config_parse_config_file("/proc/self/fd", std::to_string(file.get()).c_str(), 1);
}

// NET_DEVICES is set separately, since UCX truncates a line at 199 characters.
Pairs prefixed_settings(Devices devices) {
  Pairs pairs{
      {"UCC_CLS", "basic"},
      // UCC's default algorithms take O(n) steps in large groups.
      {"UCC_TL_UCP_TUNE", "allgather:@knomial"},
      {"UCC_TL_UCP_ALLTOALLV_PAIRWISE_NUM_POSTS", "0"},
  };
  std::erase_if(pairs, [](const auto& pair) { return !environment(pair.first.c_str()).empty(); });
  // UCP handles CUDA memory too. The CUDA and NCCL layers run kernels that hang if a rank is lost.
  pairs.emplace_back("UCC_CL_BASIC_TLS", devices == Devices::AllAndSharp ? "ucp,sharp" : "ucp");
  if (devices == Devices::AllAndSharp) {
    // Our messages are broadcasts on active sets, which this layer would send to the whole team.
    pairs.emplace_back("UCC_TL_SHARP_TUNE", "bcast:0");
    pairs.emplace_back("UCC_TL_SHARP_USE_INTERNAL_OOB", "n");  // our contexts have none
  }
  // A rank killed while it creates a POSIX segment leaves a file behind. System V is as fast.
  const std::string wanted = environment("UCX_TLS").empty() ? "^posix" : environment("UCX_TLS");
  for (const auto& [owner, forbidden] :
       {std::pair("UCC", kCrossProcessCopies), {"WORKER", kSharedMemory}}) {
    pairs.emplace_back(cat(owner, "_UCX_TLS"), restrict_transports(wanted, split_list(forbidden)));
  }
  for (const char* name : {"UCC_LOG_LEVEL", "UCC_TL_UCP_LOG_LEVEL"}) {
    if (lower(environment(name)) == "fatal") {
      pairs.emplace_back("UCC_TL_UCP_LOG_LEVEL", "error");  // error detection needs these lines
    }
  }
  return pairs;
}

struct TuningUsers {
  std::mutex mutex;
  int count = 0;
};

ucc_lib_h start_ucc(const std::string& prefix) {
  const Library& api = library();
  ScopedLog log;
  ucc_lib_config_h config = nullptr;
  ucc_lib_h lib = nullptr;
  ucc_status_t status = api.ucc_lib_config_read(prefix.c_str(), nullptr, &config);
  if (status == UCC_OK) {
    ucc_lib_params_t params{};
    params.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCC_THREAD_MULTIPLE;  // the first init sets it for process-wide pools
    status = api.ucc_init_version(UCC_API_MAJOR, UCC_API_MINOR, &params, config, &lib);
    api.ucc_lib_config_release(config);
  }
  if (status != UCC_OK) {
    throw EngineError(cat("cannot start UCC: ", api.ucc_status_string(status), log.quote()));
  }
  return lib;
}

// UCX tells them only by printing lines such as "# resource 1 : md 1 dev 1 flags -- tcp/eth0".
std::vector<std::string> transports_of(const UcxContext& context) {
  char* text = nullptr;
  std::size_t size = 0;
  FILE* stream = open_memstream(&text, &size);
  check_system(stream == nullptr ? -1 : 0, "open_memstream");
  library().ucp_context_print_info(context.get(), stream);
  std::ignore = std::fclose(stream);
  const std::unique_ptr<char, decltype(&std::free)> owner(text, std::free);
  std::istringstream lines(text);
  std::vector<std::string> transports;
  for (std::string line; std::getline(lines, line);) {
    if (line.find(" resource ") != std::string::npos) {
      transports.push_back(line.substr(line.rfind(' ') + 1));
    }
  }
  return transports;
}

}  // namespace

Pairs context_settings(const Config& config, bool is_local) {
  Pairs pairs{{"NET_DEVICES", config.devices}};
  if (!allows_sysv()) {
    return pairs;
  }
  // A small call fits in 256 bytes. Ranks must agree on this size, as on algorithm_settings().
  if (algorithm_settings().find("_FIFO_ELEM_SIZE") == std::string::npos) {
    pairs.emplace_back("SYSV_FIFO_ELEM_SIZE", "256");
  }
  // UCX would add a TCP lane to shared memory for remote access, and make a system call per poll.
  if (is_local && !config.has_rdma && environment("UCX_RNDV_SCHEME").empty() &&
      environment("UCX_MAX_RMA_RAILS").empty()) {
    pairs.insert(pairs.end(), {{"RNDV_SCHEME", "am"}, {"MAX_RMA_RAILS", "0"}});
  }
  return pairs;
}

void check_ucx(ucs_status_t status, const char* doing, const Log& log) {
  if (status != UCS_OK) {
    throw EngineError(
        cat(doing, " failed (", lower(library().ucs_status_string(status)), ")", log.quote()));
  }
}

UcxContext open_ucx(const Config& config) {
  if (split_list(config.devices).size() > kMostDevices) {
    throw EngineError(
        cat("UCX_NET_DEVICES names more than the ", kMostDevices, " devices that UCX takes"));
  }
  const Library& api = library();
  ScopedLog log;
  ucp_config_t* settings = nullptr;
  ucp_context_h context = nullptr;
  check_ucx(api.ucp_config_read(config.worker_prefix.c_str(), nullptr, &settings), "starting UCX",
            log);
  const ScopeExit release([&] { api.ucp_config_release(settings); });
  api.ucp_config_modify(settings, "NET_DEVICES", config.devices.c_str());
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_TAG;
  check_ucx(api.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, settings, &context),
            "starting UCX", log);
  return {context, api.ucp_cleanup};
}

std::string device_list(Devices devices, const Interface& interface) {
  if (devices == Devices::ProbedTcp) {
    return interface.name;
  }
  for (const char* name : {"UCC_NET_DEVICES", "UCX_NET_DEVICES"}) {
    if (std::string named = join(split_list(environment(name)), ","); !named.empty()) {
      return named;
    }
  }
  std::vector<std::string> names = usable_rdma_ports();
  names.push_back(interface.name);
  return join(names, ",");
}

std::string algorithm_settings() {
  std::vector<std::string> found;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const std::string_view name = setting.substr(0, setting.find('='));
    const bool selects_algorithm = name.ends_with("_TLS") || name.ends_with("_CLS") ||
                                   name.ends_with("_TUNE") ||
                                   name.find("_ALLGATHER_") != std::string_view::npos;
    const bool sizes_buffer = name.ends_with("_SEG_SIZE") || name.ends_with("_FIFO_SIZE") ||
                              name.ends_with("_FIFO_ELEM_SIZE");
    if ((name.starts_with("UCC_") && selects_algorithm) ||
        (name.starts_with("UCX_") && sizes_buffer)) {
      found.emplace_back(setting);
    }
  }
  std::ranges::sort(found);
  return join(found, " ");
}

TcpTuning::TcpTuning(const Interface& interface) {
  auto& users = per_process<TuningUsers>();
  const std::scoped_lock lock(users.mutex);
  if (users.count == 0) {
    // Use one size for both directions, even if the user set only one: a sent segment must fit the
    // receive buffer.
    std::string segment = "256k";
    for (const char* name : {"UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"}) {
      segment = environment(name).empty() ? segment : environment(name);
    }
    register_settings(as_lines(
        "UCX_TCP_", {{"CONN_NB", "y"},  // else connect() blocks on a NIC that drops packets
                     {"TX_SEG_SIZE", segment},
                     {"RX_SEG_SIZE", segment},
                     {"AF_PRIO", is_ipv6(interface.address) ? "inet6,inet" : "inet,inet6"}}));
  }
  ++users.count;
}

TcpTuning::~TcpTuning() {
  auto& users = per_process<TuningUsers>();
  const std::scoped_lock lock(users.mutex);
  try {
    if (--users.count == 0) {
      register_settings(as_lines("UCX_TCP_", {{"CONN_NB", "n"},
                                              {"TX_SEG_SIZE", "8k"},
                                              {"RX_SEG_SIZE", "64k"},
                                              {"AF_PRIO", "inet,inet6"}}));
    }
  } catch (const std::exception& error) {
    log(Level::Debug, error.what());
  }
}

const Config& config_for(Devices devices, const Interface& interface) {
  struct Registry {
    std::mutex mutex;
    std::map<std::string, Config> by_text;
    int prefixes = 0;
  };
  auto& registry = per_process<Registry>();
  Config config;
  config.devices = device_list(devices, interface);
  const Pairs settings = prefixed_settings(devices);
  const std::string scheme = environment("UCX_RNDV_SCHEME");
  const std::string text = as_lines("", settings) + config.devices + " " + scheme;

  const std::scoped_lock lock(registry.mutex);
  if (const auto known = registry.by_text.find(text); known != registry.by_text.end()) {
    return known->second;
  }
  const std::string prefix = cat("SAFE", ++registry.prefixes);
  register_settings(as_lines(prefix + "_", settings));
  config.worker_prefix = prefix + "_WORKER";
  config.transports = transports_of(open_ucx(config));
  config.has_rdma = uses_rdma(config.transports);
  if (!config.has_rdma && scheme.empty()) {
    register_settings(as_lines(prefix + "_", {{"UCC_UCX_RNDV_SCHEME", "put_zcopy"},
                                              {"WORKER_UCX_RNDV_SCHEME", "put_zcopy"}}));
  }
  config.lib = start_ucc(prefix);
  return registry.by_text[text] = std::move(config);
}

}  // namespace ucc_safe::ucc
