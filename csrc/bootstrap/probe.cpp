#include "bootstrap/probe.h"

#include <cerrno>
#include <set>

namespace ucc_safe {
namespace {

constexpr Seconds kSlowAddressGrace = 1200ms;  // TCP resends a lost SYN after a second

std::string describe_error(const Link& link) {
  if (!link.closed()) {
    return "no answer";
  }
  return link.error() == 0 || link.error() == EPROTO ? "a stranger answered"
                                                     : system_message(link.error());
}

}  // namespace

void run_probes(const Credentials& credentials, std::vector<Probe>& probes, Seconds limit,
                const CancelCheck& cancel_check) {
  std::vector<Link> links;
  std::set<int> unreached;
  for (const Probe& probe : probes) {
    links.emplace_back(credentials, probe.job_rank, probe.endpoint, Link::Purpose::Probe);
    unreached.insert(probe.job_rank);
  }
  for (Stopwatch waited; waited.elapsed() < limit; cancel_check()) {
    std::vector<pollfd> open;
    for (Link& link : links) {
      link.receive();
      if (link.trusted() && unreached.erase(link.peer()) > 0 && unreached.empty()) {
        limit = std::min(limit, waited.elapsed() + kSlowAddressGrace);
      } else if (!link.trusted() && !link.closed()) {
        open.push_back(link.wanted());
      }
    }
    if (open.empty()) {
      break;
    }
    poll(open.data(), open.size(), 20);
  }
  for (std::size_t i = 0; i < probes.size(); ++i) {
    probes[i].reached = links[i].trusted();
    probes[i].error = probes[i].reached ? "" : describe_error(links[i]);
  }
}

}  // namespace ucc_safe
