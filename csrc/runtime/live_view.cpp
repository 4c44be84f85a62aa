#include "runtime/live_view.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "diagnostics/json.h"
#include "runtime/wait_graph.h"

namespace ucc_safe {
namespace {

constexpr int kVersion = 1;
constexpr int kMostClients = 8;
constexpr Seconds kShortestWait = 250ms;
constexpr Seconds kSendLimit = 500ms;

std::string list_of(const Statuses& statuses, const std::vector<int>& ranks) {
  std::vector<std::string> items;
  for (const int rank : ranks) {
    if (statuses.contains(rank)) {
      items.push_back(std::to_string(statuses.at(rank).global_rank));
    }
  }
  return cat("[", join(items, ","), "]");
}

void write_rank(JsonText& json, const ProcessInfo& process, const RankStatus& status) {
  const auto wait = std::ranges::find_if(status.waits, [](const Wait& one) {
    return one.holds_up_rank && Seconds(one.seconds) >= kShortestWait;
  });
  const bool is_waiting = wait != status.waits.end();
  const char* state = status.presence == RankStatus::Presence::Gone     ? "gone"
                      : status.presence == RankStatus::Presence::Silent ? "silent"
                      : is_waiting                                      ? "waiting"
                                                                        : "running";
  json << "{\"rank\": " << status.global_rank << ", " << JsonField{"host", process.host.name}
       << ", \"pid\": " << process.pid << ", " << JsonField{"state", state} << ", "
       << JsonField{"call", is_waiting ? wait->call : status.last_call} << ", "
       << JsonField{"stack", status.stack} << ", \"calls\": " << status.calls
       << ", \"bytes\": " << status.bytes
       << cat(", \"calls_per_second\": ", status.calls_per_second,
              ", \"bytes_per_second\": ", status.bytes_per_second,
              ", \"waited_seconds\": ", is_waiting ? wait->seconds : 0, "}\n");
}

std::string render(const Job& job, const Statuses& statuses, const std::vector<int>& slow) {
  const WaitGraph graph(statuses, kShortestWait);
  std::set<int> awaited;
  for (const auto& [rank, status] : statuses) {
    const std::vector<int> ranks = graph.awaited(rank);
    awaited.insert(ranks.begin(), ranks.end());
  }
  std::vector<std::string> cycles;
  for (const WaitGraph::Deadlock& deadlock : graph.possible_deadlocks()) {
    cycles.push_back(list_of(statuses, transformed(deadlock.cycle, &WaitGraph::Edge::rank)));
  }
  const auto own = statuses.find(job.self());
  std::string text = cat(
      "{\"version\": ", kVersion, R"(, "job": ")", hex(job.world_group()), R"(", "world_size": )",
      statuses.size(), ", \"groups\": ", own == statuses.end() ? 0 : own->second.groups.size(),
      ", \"waiting_for\": ", list_of(statuses, graph.follow({awaited.begin(), awaited.end()}).ends),
      ", \"cycles\": [", join(cycles, ","), "], \"slow\": ", list_of(statuses, slow), "}\n");
  const auto json = std::make_unique<JsonText>();
  for (const auto& [rank, status] : statuses) {
    json->clear();
    write_rank(*json, job.member(rank), status);
    text += json->view();
  }
  return text;
}

}  // namespace

LiveView::LiveView()
    : socket_([] { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }) {
  sockaddr_un address{AF_UNIX, {}};
  const std::string name = "ucc_safe/top/" + hex(random_word());
  name.copy(address.sun_path + 1, name.size());
  if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address),
           offsetof(sockaddr_un, sun_path) + 1 + name.size()) != 0 ||
      listen(socket_.get(), kMostClients) != 0) {
    socket_ = {};
  }
}

std::vector<UniqueFd> LiveView::accept() const {
  std::vector<UniqueFd> clients;
  for (int tried = 0; socket_ && tried < kMostClients; ++tried) {
    UniqueFd client(
        [&] { return accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!client) {
      break;
    }
    ucred peer{};
    socklen_t size = sizeof peer;
    if (getsockopt(client.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
        peer.uid == geteuid()) {
      clients.push_back(std::move(client));
    }
  }
  return clients;
}

void LiveView::send(const std::vector<UniqueFd>& clients, const Job& job, const Statuses& statuses,
                    const std::vector<int>& slow) {
  const std::string text = render(job, statuses, slow);
  Stopwatch spent;
  for (const UniqueFd& client : clients) {
    for (std::string_view rest = text; !rest.empty();) {
      const ssize_t sent = ::send(client.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
      if (sent >= 0) {
        rest.remove_prefix(sent);
      } else if (errno != EAGAIN || spent.elapsed() > kSendLimit) {
        break;
      } else {
        pollfd writable{client.get(), POLLOUT, 0};
        poll(&writable, 1, 20);
      }
    }
  }
}

}  // namespace ucc_safe
