// Knows who is alive, whatever the engines, the GIL and the store's host are doing.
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

// Member m keeps a link to the first present member at or after m + 1, m + 2, m + 4 and so on.
// Fates and notices are flooded over those links. One thread does the waiting; any thread may call.
class FailureDetector {
 public:
  // Told of news on the monitor's thread, with no lock held. Neither call may block.
  class Observer {
   public:
    virtual void on_peer_state(int member, const PeerState& peer_state) = 0;
    virtual void on_notice(int writer, std::string_view body) = 0;

   protected:
    ~Observer() = default;
  };

  struct Timing {
    Seconds peer_timeout = kForever;
    Seconds shortest_peer_timeout = kForever;  // among all members: it sets the heartbeat
  };

  // Answers probes and accepts links at once.
  FailureDetector(Listener listener, const Credentials& credentials, Timing timing,
                  Observer& observer);
  FailureDetector(const FailureDetector&) = delete;
  FailureDetector& operator=(const FailureDetector&) = delete;
  ~FailureDetector();  // says goodbye

  void connect(std::vector<Endpoint> endpoints);
  bool connected() const;  // every link that this member dials is up
  std::size_t link_count() const;

  // These two have handed their news to the kernel when they return.
  void publish(std::string body);  // the observer does not hear its own notices
  void publish_exit_reason(std::string words);

  // Async-signal-safe, for every monitor of the process. Waits a moment for their threads.
  static void publish_exit_reason_in_signal(std::string_view words);

 private:
  struct Redial {
    Stopwatch since_first;
    Clock::time_point next{};
    int refusals = 0;
  };

  void run();
  void wait_for_traffic();
  void say_goodbye();
  void wake() const;

  // These need mutex_.
  void accept_links();
  void serve(Link& link);
  void handle(const std::string& encoded, const Link& from);
  void catch_up(Link& link);
  void judge(Link& link);
  void dial_missing_links();
  std::vector<int> wanted_peers() const;
  bool linked_to(int member, bool established) const;
  void accuse(int member, PeerState::Kind kind);
  void declare(int member, const PeerState& peer_state);
  void flood(const std::string& encoded, const Link* except = nullptr);
  bool present(int member) const { return peer_states_[member].kind == PeerState::Kind::Present; }

  const Credentials credentials_;
  const Seconds heartbeat_;
  const Seconds peer_timeout_;
  Observer& observer_;
  const Listener listener_;
  const UniqueFd wakeup_;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> signal_reason_sent_{false};

  mutable std::mutex mutex_;
  std::vector<Endpoint> endpoints_;
  std::list<Link> links_;
  std::map<int, Redial> redials_;
  std::vector<PeerState> peer_states_;
  std::vector<SeenSerials> seen_;
  std::uint64_t serial_ = 0;
  std::deque<std::string> recent_notices_;  // replayed on new links
  std::vector<Frame> unreported_;           // for the observer
  Clock::time_point next_heartbeat_{};
  bool accept_failed_ = false;

  Clock::time_point doubts_resets_until_{};  // for its own thread
  std::thread thread_;
};

}  // namespace ucc_safe
