#include "bootstrap/network.h"

#include <map>
#include <set>

#include "bootstrap/probe.h"
#include "common/codec.h"
#include "common/text.h"
#include "membership/failure_detector.h"

namespace ucc_safe {
namespace {

constexpr Seconds kProbeLimit = 5s;
constexpr std::size_t kLinesShown = 12;

// What a rank of a job on several hosts announces, once it admits those hosts alone.
struct ProbeTarget {
  Key token_share;
  std::uint16_t port = 0;

  void fields(auto& io) { io(token_share, port); }
};

class NetworkChooser {
 public:
  NetworkChooser(Rendezvous& rendezvous, const std::vector<ProcessInfo>& members)
      : rendezvous_(rendezvous), members_(members) {
    for (int job_rank = 0; job_rank < std::ssize(members); ++job_rank) {
      if (leader_of_host_.try_emplace(members[job_rank].host.id, job_rank).second) {
        leaders_.push_back(job_rank);
        for (const Interface& interface : members[job_rank].host.interfaces) {
          ++hosts_on_subnet_[interface.subnet];
        }
      }
    }
  }

  Network on_one_host(Listener listener, Key token) {
    Network network{std::move(listener), token, choose(), {}};
    for (const ProcessInfo& member : members_) {
      network.endpoints.push_back({kLoopback, member.port});
    }
    return network;
  }

  Network on_several_hosts() {
    const Key token = probe_all();
    std::vector<Interface> interfaces = choose();
    Listener listener(interfaces[rendezvous_.group_info().rank].address);
    std::vector<Endpoint> endpoints;
    for (const std::string& port : allgather(encode(listener.port()))) {
      endpoints.push_back({interfaces[endpoints.size()].address, decode<std::uint16_t>(port)});
    }
    return {std::move(listener), token, std::move(interfaces), std::move(endpoints)};
  }

 private:
  struct FailedProbe {
    int prober = 0;
    Probe probe;
  };

  // The failure detector has no links yet, so only this timeout catches a rank that dies now.
  std::vector<std::string> allgather(const std::string& payload) {
    return rendezvous_.allgather(payload, std::clamp(rendezvous_.store_client().timeout(),
                                                     kProbeLimit + 2s, 4 * kProbeLimit));
  }

  // Returns the job's token. It combines a share from every rank, so a rank that hosts the store
  // has shut strangers out of it before the token can be known.
  Key probe_all() {
    const int self = rendezvous_.group_info().rank;
    Listener listener(contains(leaders_, self) ? "" : kLoopback);
    Credentials credentials{{}, self, rendezvous_.group_info().size()};
    std::vector<std::uint16_t> ports;
    for (const std::string& payload :
         allgather(encode(ProbeTarget{{random_word(), random_word()}, listener.port()}))) {
      const auto target = decode<ProbeTarget>(payload);
      credentials.token.low ^= target.token_share.low;
      credentials.token.high ^= target.token_share.high;
      ports.push_back(target.port);
    }
    const FailureDetector answers_probes(std::move(listener), credentials, {}, [](const Frame&) {});
    probe(credentials, ports);
    return credentials.token;
  }

  std::vector<Interface> choose() {
    const auto unreachable =
        filtered(leaders_, [&](int leader) { return reachable_interfaces(leader).empty(); });
    if (!unreachable.empty()) {
      throw Error(no_route_failure(unreachable));
    }
    return transformed(indices(members_.size()), [&](int rank) { return best_interface(rank); });
  }

  void probe(const Credentials& credentials, const std::vector<std::uint16_t>& ports) {
    std::vector<Probe> probes;
    const std::size_t own = index_of(leaders_, credentials.job_rank);
    for (std::size_t stride = 1; own < leaders_.size() && stride < leaders_.size(); stride *= 2) {
      const int target = leaders_[(own + stride) % leaders_.size()];
      const auto& interfaces = members_[target].host.interfaces;
      for (std::uint32_t index = 0; index < interfaces.size(); ++index) {
        if (!interfaces[index].loopback) {
          probes.push_back({target, index, {interfaces[index].address, ports[target]}, false, ""});
        }
      }
    }
    run_probes(credentials, probes, kProbeLimit, rendezvous_.store_client().cancel_check());
    std::erase_if(probes, [](const Probe& probe) { return probe.reached; });
    const auto reports = allgather(encode(probes));
    for (const int prober : leaders_) {
      for (const Probe& probe : decode<std::vector<Probe>>(reports[prober])) {
        failed_probes_[probe.job_rank].push_back({prober, probe});
        unreliable_subnets_.insert(
            members_.at(probe.job_rank).host.interfaces.at(probe.interface).subnet);
      }
    }
  }

  std::vector<Interface> reachable_interfaces(int leader) {
    const auto& interfaces = members_[leader].host.interfaces;
    std::vector<Interface> found;
    for (std::uint32_t index = 0; index < interfaces.size(); ++index) {
      const auto missed = [&](const FailedProbe& failed) {
        return failed.probe.interface == index;
      };
      if (leaders_.size() == 1 ||
          (!interfaces[index].loopback && std::ranges::none_of(failed_probes_[leader], missed))) {
        found.push_back(interfaces[index]);
      }
    }
    return found;
  }

  Interface best_interface(int job_rank) {
    const std::vector<Interface> all =
        reachable_interfaces(leader_of_host_.at(members_[job_rank].host.id));
    const std::string& named = members_[job_rank].named_interface;
    const auto allowed = filtered(all, [&](const Interface& interface) {
      return named.empty() || lower(interface.name) == lower(named);
    });
    if (allowed.empty()) {
      throw Error(bad_interface_failure(job_rank, all));
    }
    // A subnet that only one host has may be a bridge that answers through another NIC, so prefer
    // shared ones. The last key makes hosts with identical NICs choose the same subnet.
    return std::ranges::max(allowed, {}, [&](const Interface& interface) {
      return std::tuple(interface.loopback, !unreliable_subnets_.contains(interface.subnet),
                        hosts_on_subnet_[interface.subnet] > 1, interface.mbps,
                        hosts_on_subnet_[interface.subnet], !is_ipv6(interface.address),
                        interface.subnet);
    });
  }

  int global_rank(int job_rank) const { return rendezvous_.group_info().ranks[job_rank]; }

  std::string name_host(int job_rank) const {
    return cat(members_[job_rank].host.name, " (rank ", global_rank(job_rank), ")");
  }

  Failure bad_interface_failure(int job_rank, const std::vector<Interface>& all) const {
    const auto names = transformed(
        all, [](const Interface& one) { return cat(one.name, " (", one.address, ")"); });
    const ProcessInfo& member = members_[job_rank];
    const bool exists = std::ranges::any_of(member.host.interfaces, [&](const Interface& i) {
      return lower(i.name) == lower(member.named_interface);
    });
    return rendezvous_.store_client().failure(
        {global_rank(job_rank)},
        cat("UCC_SAFE_INTERFACE is ", member.named_interface, " on ", name_host(job_rank), ", ",
            exists ? "where the other hosts cannot reach it" : "where no such interface is up",
            ". These work: ", join(names, ", ")));
  }

  Failure no_route_failure(const std::vector<int>& unreachable) {
    std::vector<int> ranks;
    std::vector<std::string> lines;
    for (const int leader : unreachable) {
      ranks.push_back(global_rank(leader));
      if (failed_probes_[leader].empty()) {
        lines.push_back(cat(name_host(leader), " has no address that another host could use"));
      }
      for (const auto& [prober, probe] : failed_probes_[leader]) {
        lines.push_back(cat(name_host(prober), " cannot reach ", name_host(leader), " on ",
                            members_[leader].host.interfaces[probe.interface].name, ", ",
                            probe.endpoint.address, " port ", probe.endpoint.port, ": ",
                            probe.error));
      }
    }
    if (lines.size() > kLinesShown) {
      lines[kLinesShown - 1] = cat("and ", lines.size() - kLinesShown + 1, " more");
      lines.resize(kLinesShown);
    }
    return rendezvous_.store_client().failure(
        ranks, cat("no network leads to ", name_ranks(ranks), "\n", indent(join(lines, "\n"), 2)));
  }

  Rendezvous& rendezvous_;
  const std::vector<ProcessInfo>& members_;
  std::map<std::uint64_t, int> leader_of_host_;
  std::vector<int> leaders_;  // the first job rank on each host
  std::map<std::string, int> hosts_on_subnet_;
  std::set<std::string> unreliable_subnets_;               // where some probe failed
  std::map<int, std::vector<FailedProbe>> failed_probes_;  // by the job rank probed
};

}  // namespace

bool is_on_several_hosts(const std::vector<ProcessInfo>& members) {
  return !all_equal(members, [](const ProcessInfo& member) { return member.host.id; });
}

Network choose_network(Rendezvous& rendezvous, const std::vector<ProcessInfo>& members,
                       Listener listener, Key token) {
  NetworkChooser chooser(rendezvous, members);
  return is_on_several_hosts(members) ? chooser.on_several_hosts()
                                      : chooser.on_one_host(std::move(listener), token);
}

}  // namespace ucc_safe
