#include "bootstrap/network.h"

#include <map>
#include <set>

#include "bootstrap/probe.h"
#include "common/codec.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr Seconds kProbeLimit = 5s;
constexpr std::size_t kLinesShown = 12;

class Chooser {
 public:
  Chooser(Rendezvous& rendezvous, const std::vector<Member>& members)
      : rendezvous_(rendezvous), members_(members) {
    for (int member = 0; member < std::ssize(members); ++member) {
      if (first_on_host_.try_emplace(members[member].host.id, member).second) {
        speakers_.push_back(member);
        for (const Interface& interface : members[member].host.interfaces) {
          ++hosts_on_subnet_[interface.subnet];
        }
      }
    }
  }

  std::vector<Interface> choose(const Credentials& credentials) {
    if (speakers_.size() > 1) {
      probe(credentials);
    }
    std::vector<int> cut_off;
    std::ranges::copy_if(speakers_, std::back_inserter(cut_off),
                         [&](int speaker) { return working(speaker).empty(); });
    if (!cut_off.empty()) {
      throw Error(no_path(cut_off));
    }
    std::vector<Interface> chosen;
    chosen.reserve(members_.size());
    for (int member = 0; member < std::ssize(members_); ++member) {
      chosen.push_back(best(member));
    }
    return chosen;
  }

 private:
  struct Finding {
    int prober = 0;
    Probe probe;
  };

  void probe(const Credentials& credentials) {
    std::vector<Probe> probes;
    const std::size_t own = std::ranges::find(speakers_, credentials.member) - speakers_.begin();
    for (std::size_t stride = 1; own < speakers_.size() && stride < speakers_.size(); stride *= 2) {
      const int target = speakers_[(own + stride) % speakers_.size()];
      const auto& interfaces = members_[target].host.interfaces;
      for (std::uint32_t index = 0; index < interfaces.size(); ++index) {
        if (!interfaces[index].loopback) {
          probes.push_back(
              {target, index, {interfaces[index].address, members_[target].port}, false, ""});
        }
      }
    }
    run_probes(credentials, probes, kProbeLimit, rendezvous_.store_client().cancel_check());
    // The monitor has no links yet, so only this limit notices a rank that dies now.
    const Seconds limit =
        std::clamp(rendezvous_.store_client().timeout(), kProbeLimit + 2s, 4 * kProbeLimit);
    const auto reports = rendezvous_.allgather(encode(probes), limit);
    for (const int prober : speakers_) {
      for (const Probe& probe : decode<std::vector<Probe>>(reports[prober])) {
        findings_[probe.member].push_back({prober, probe});
        if (!probe.reached) {
          patchy_subnets_.insert(
              members_.at(probe.member).host.interfaces.at(probe.interface).subnet);
        }
      }
    }
  }

  std::vector<Interface> working(int speaker) {
    const auto& interfaces = members_[speaker].host.interfaces;
    std::vector<Interface> found;
    for (std::uint32_t index = 0; index < interfaces.size(); ++index) {
      const auto missed = [&](const Finding& finding) {
        return finding.probe.interface == index && !finding.probe.reached;
      };
      if (speakers_.size() == 1 ||
          (!interfaces[index].loopback && std::ranges::none_of(findings_[speaker], missed))) {
        found.push_back(interfaces[index]);
      }
    }
    return found;
  }

  Interface best(int member) {
    const std::vector<Interface> all = working(first_on_host_.at(members_[member].host.id));
    const std::string& named = members_[member].named_interface;
    std::vector<Interface> allowed;
    std::ranges::copy_if(all, std::back_inserter(allowed), [&](const Interface& interface) {
      return named.empty() || lower(interface.name) == lower(named);
    });
    if (allowed.empty()) {
      throw Error(wrong_name(member, all));
    }
    // A subnet of its own may be a bridge that answers through another card. The last key makes
    // hosts with equal cards choose alike.
    return std::ranges::max(allowed, {}, [&](const Interface& interface) {
      return std::tuple(interface.loopback, !patchy_subnets_.contains(interface.subnet),
                        hosts_on_subnet_[interface.subnet] > 1, interface.mbps,
                        hosts_on_subnet_[interface.subnet], !is_ipv6(interface.address),
                        interface.subnet);
    });
  }

  int global(int member) const { return rendezvous_.group_info().ranks[member]; }

  std::string name_host(int member) const {
    return cat(members_[member].host.name, " (rank ", global(member), ")");
  }

  Failure wrong_name(int member, const std::vector<Interface>& all) const {
    std::vector<std::string> names;
    names.reserve(all.size());
    for (const Interface& interface : all) {
      names.push_back(cat(interface.name, " (", interface.address, ")"));
    }
    const Member& culprit = members_[member];
    const bool exists = std::ranges::any_of(culprit.host.interfaces, [&](const Interface& i) {
      return lower(i.name) == lower(culprit.named_interface);
    });
    return rendezvous_.store_client().failure(
        {global(member)},
        cat("UCC_SAFE_INTERFACE is ", culprit.named_interface, " on ", name_host(member), ", ",
            exists ? "where the other hosts cannot reach it" : "where no such interface is up",
            ". These work: ", join(names, ", ")));
  }

  Failure no_path(const std::vector<int>& cut_off) {
    std::vector<int> ranks;
    std::vector<std::string> lines;
    for (const int speaker : cut_off) {
      ranks.push_back(global(speaker));
      if (findings_[speaker].empty()) {
        lines.push_back(cat(name_host(speaker), " has no address that another host could use"));
      }
      for (const auto& [prober, probe] : findings_[speaker]) {
        const auto& interfaces = members_[speaker].host.interfaces;
        if (!probe.reached && probe.interface < interfaces.size()) {
          lines.push_back(cat(name_host(prober), " cannot reach ", name_host(speaker), " on ",
                              interfaces[probe.interface].name, ", ", probe.endpoint.address,
                              " port ", probe.endpoint.port, ": ", probe.trouble));
        }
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
  const std::vector<Member>& members_;
  std::map<std::uint64_t, int> first_on_host_;
  std::vector<int> speakers_;  // the first member of each host
  std::map<std::string, int> hosts_on_subnet_;
  std::set<std::string> patchy_subnets_;          // that some host could not reach
  std::map<int, std::vector<Finding>> findings_;  // by the member probed
};

}  // namespace

std::vector<Interface> choose_network(Rendezvous& rendezvous, const Credentials& credentials,
                                      const std::vector<Member>& members) {
  return Chooser(rendezvous, members).choose(credentials);
}

}  // namespace ucc_safe
