// Tests the failure detector alone, over loopback. Usage: membership_test [RANKS]
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <csignal>

#include "check.h"
#include "membership/membership_view.h"

namespace ucc_safe {
namespace {

constexpr Key kToken{0x0706050403020100, 0x0f0e0d0c0b0a0908};
constexpr int kVictim = 3;

std::unique_ptr<MembershipView> start(Listener listener, int job_rank,
                                      const std::vector<Endpoint>& endpoints) {
  auto view = std::make_unique<MembershipView>(
      std::move(listener), Credentials{kToken, job_rank, static_cast<int>(endpoints.size())},
      FailureDetector::Timing{});
  view->detector().connect(endpoints, [](int) { return false; });
  return view;
}

// The rank to be killed, which runs in a child process. It inherits the endpoints, and sends its
// port back through a pipe.
struct Victim {
  Victim(std::vector<Endpoint>& endpoints) {
    std::array<int, 2> pipe_ends{};
    CHECK(pipe(pipe_ends.data()) == 0);
    std::uint16_t& port = endpoints[kVictim].port;
    if ((pid = fork()) == 0) {
      alarm(120);
      Listener listener;
      port = listener.port();
      CHECK(write(pipe_ends[1], &port, sizeof port) == sizeof port);
      const auto view = start(std::move(listener), kVictim, endpoints);
      pause();
    }
    CHECK(read(pipe_ends[0], &port, sizeof port) == sizeof port);
  }
  pid_t pid = 0;
};

void test_keyed_hash() {
  // Test vectors from the SipHash reference code.
  CHECK(keyed_hash(kToken, "") == 0x726fdb47dd0e0e31);
  CHECK(keyed_hash(kToken, std::string("\0\1\2\3\4\5\6\7\10\11\12\13\14\15\16", 15)) ==
        0xa129ca6149be45e5);
}

void test_failure_detection(int size) {
  std::vector<Listener> listeners(size);
  std::vector<Endpoint> endpoints;
  for (const Listener& listener : listeners) {
    endpoints.push_back({"127.0.0.1", listener.port()});
  }
  const Victim victim(endpoints);
  std::map<int, std::unique_ptr<MembershipView>> views;
  for (int job_rank = 0; job_rank < size; ++job_rank) {
    if (job_rank != kVictim) {
      views[job_rank] = start(std::move(listeners[job_rank]), job_rank, endpoints);
    }
  }
  const auto all = [&](auto holds) {
    return std::ranges::all_of(views, [&](auto& entry) { return holds(*entry.second); });
  };
  const auto all_know = [&](int job_rank, PeerState::Kind kind) {
    return all([&](MembershipView& view) {
      const auto peer_states = view.peer_states();
      return peer_states.contains(job_rank) && peer_states.at(job_rank).value.kind == kind;
    });
  };
  CHECK(eventually(
      [&] { return all([](MembershipView& view) { return view.detector().connected(); }); }));
  const std::size_t max_links = std::size_t{4} * std::bit_width(static_cast<unsigned>(size - 1));
  CHECK(all([&](MembershipView& view) { return view.detector().link_count() <= max_links; }));

  Link wrong_token({{1, 2}, 1, size}, 0, endpoints[0], Link::Purpose::Heartbeat);
  CHECK(eventually([&] { return !wrong_token.receive() && wrong_token.closed(); }));
  CHECK(!wrong_token.trusted());
  CHECK(all([](MembershipView& view) { return view.peer_states().empty(); }));

  const auto killed = Clock::now();
  kill(victim.pid, SIGKILL);
  CHECK(eventually([&] { return all_know(kVictim, PeerState::Kind::Died); }, 1s));
  std::printf("%d members learnt of a death in %.0f ms, with at most %zu links each\n", size,
              Seconds(Clock::now() - killed).count() * 1e3, max_links);
  waitpid(victim.pid, nullptr, 0);

  // All of rank 0's original neighbours leave. No rank may mistake that for a death, and rank 0's
  // exit reason must still reach everyone.
  for (int stride = 1; stride < size; stride *= 2) {
    views.erase(stride);
    views.erase(size - stride);
  }
  views[0]->detector().publish_exit_reason("farewell");
  CHECK(eventually(
      [&] { return all_know(0, PeerState::Kind::Failed) && all_know(1, PeerState::Kind::Left); }));
  CHECK(all([](MembershipView& view) {
    return std::ranges::all_of(view.peer_states(), [](const auto& entry) {
      return entry.first == 0 || entry.first == kVictim ||
             entry.second.value.kind == PeerState::Kind::Left;
    });
  }));
}

}  // namespace
}  // namespace ucc_safe

int main(int argc, char** argv) {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);
  ucc_safe::test_keyed_hash();
  ucc_safe::test_failure_detection(argc > 1 ? std::stoi(argv[1]) : 256);
}
