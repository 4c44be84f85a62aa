// Detects dead ranks, independently of the engines, the GIL and the store.
#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "common/text.h"
#include "membership/frames.h"
#include "membership/link.h"

namespace ucc_safe {

// Job rank r keeps a TCP link to the first present rank at or after r + 1, r + 2, r + 4 and so on.
// Peer states and notices (opaque broadcast messages) are flooded over those links. A link that is
// reset is dialled again. Only a clean close, or a witness on the same host, proves a death.
// Thread-safe; one background thread polls the sockets.
class FailureDetector {
 public:
  // Gets peer states and notices, on the detector's thread, with no lock held. Must not block.
  using Observer = std::function<void(const Frame&)>;

  struct Timing {
    Seconds peer_timeout = kForever;
    Seconds shortest_peer_timeout = kForever;  // over all ranks; sets the heartbeat interval
  };

  // Accepts links and probes at once, before connect().
  FailureDetector(Listener listener, const Credentials& credentials, Timing timing,
                  Observer observer);
  FailureDetector(const FailureDetector&) = delete;
  FailureDetector& operator=(const FailureDetector&) = delete;
  ~FailureDetector();  // tells the peers that this rank left

  // `has_exited` tells whether a job rank's process is known to have ended, and must not block.
  void connect(std::vector<Endpoint> endpoints, std::function<bool(int)> has_exited);
  bool connected() const;  // every link that this rank dials is up
  std::size_t link_count() const;

  // Both write to the sockets before they return.
  void publish(std::string body);  // not delivered to our own observer
  void publish_exit_reason(std::string reason);

  // Sends a notice to one other rank, in O(log n) hops. It is lost if a link on its way breaks.
  void send(int job_rank, std::string body);
  // A notice that this rank's neighbours get with every heartbeat from now on.
  void set_heartbeat(std::string body);

  // Async-signal-safe. Hands the reason to every detector in the process, and waits briefly for
  // their threads to send it.
  static void publish_exit_reason_in_signal(std::string_view reason);

 private:
  struct Redial {
    Stopwatch since_first;
    Clock::time_point next{};
    std::optional<Stopwatch> since_refusal;
  };

  void run();
  void wait_for_traffic();
  void close_gracefully();
  void wake() const;

  // These need mutex_.
  void accept_links();
  void read_frames(Link& link);
  void handle_frame(const std::string& encoded, const Link& from);
  void replay_to(Link& link);
  void check_link(Link& link);
  void dial_missing_links();
  std::vector<int> wanted_peers() const;
  bool linked_to(int job_rank, Link::Purpose purpose, bool established) const;
  bool fully_linked_to(int job_rank) const;
  bool is_silent(int job_rank);
  void suspect(int job_rank, const PeerState& peer_state);
  PeerState silence() const;
  void update_state(int job_rank, const PeerState& peer_state);
  void flood(const std::string& encoded, const Link* except = nullptr);
  void route(const std::string& encoded, int recipient);
  bool present(int job_rank) const {
    return peer_states_[job_rank].kind == PeerState::Kind::Present;
  }

  const Credentials credentials_;
  const Seconds heartbeat_interval_;
  const Seconds peer_timeout_;
  const Observer observer_;
  const Listener listener_;
  const UniqueFd wakeup_;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> signal_reason_sent_{false};

  mutable std::mutex mutex_;
  std::vector<Endpoint> endpoints_;
  std::function<bool(int)> has_exited_;
  std::list<Link> links_;
  std::map<int, Redial> redials_;
  std::vector<PeerState> peer_states_;
  std::vector<SeenSerials> seen_;
  std::uint64_t last_serial_ = 0;
  std::deque<std::string> recent_notices_;  // replayed on new links
  std::vector<Frame> unreported_;           // not yet passed to the observer
  std::string heartbeat_;
  Clock::time_point next_heartbeat_{};
  bool accept_failed_ = false;

  std::thread thread_;
};

}  // namespace ucc_safe
