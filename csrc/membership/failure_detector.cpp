#include "membership/failure_detector.h"

#include <sys/eventfd.h>

#include <cerrno>

#include "common/codec.h"
#include "common/error.h"

namespace ucc_safe {
namespace {

constexpr Seconds kMaxHeartbeatInterval = 400ms;
constexpr auto kRedialInterval = 50ms;
// Long enough for news of a clean exit to arrive over another link.
constexpr Seconds kRefusedUntilDead = 150ms;
constexpr Seconds kRefusedUntilUnreachable = 3s;
constexpr std::array kLinksToEachPeer{Link::Purpose::Heartbeat, Link::Purpose::Idle};
constexpr Seconds kHandshakeLimit = 10s;
constexpr std::size_t kMaxUnauthenticated = 64;
constexpr std::size_t kRecentNotices = 256;
constexpr Seconds kShutdownLimit = 500ms;
constexpr auto kExitReasonLimit = 700ms;

// Shared with signal handlers.
std::array<std::atomic<FailureDetector*>, 4096> live_detectors{};
FixedText<8 * kKiB> signal_reason;
std::atomic<bool> signal_reason_ready{false};

void replace_detector(FailureDetector* before, FailureDetector* after) {
  for (auto& slot : live_detectors) {
    if (FailureDetector* expected = before; slot.compare_exchange_strong(expected, after)) {
      return;
    }
  }
}

// An accepted connection that has not yet proved that it belongs to this job.
bool is_unauthenticated(const Link& link) { return !link.dialled() && !link.trusted(); }

bool carries_frames(const Link& link) {
  return link.trusted() && link.purpose() == Link::Purpose::Heartbeat;
}

std::string state_frame(int job_rank, const PeerState& peer_state) {
  return encode(Frame{Frame::Kind::PeerState, job_rank, 0, encode(peer_state)});
}

}  // namespace

FailureDetector::FailureDetector(Listener listener, const Credentials& credentials, Timing timing,
                                 Observer observer)
    : credentials_(credentials),
      heartbeat_interval_(
          std::clamp<Seconds>(timing.shortest_peer_timeout / 4, 5ms, kMaxHeartbeatInterval)),
      peer_timeout_(timing.peer_timeout),
      observer_(std::move(observer)),
      listener_(std::move(listener)),
      wakeup_([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); }),
      peer_states_(credentials.job_size),
      seen_(credentials.job_size) {
  check_system(wakeup_.get(), "eventfd");
  [[maybe_unused]] static const int kForgetInChild =
      pthread_atfork(nullptr, nullptr, [] { std::ranges::fill(live_detectors, nullptr); });
  thread_ = start_thread("ucc_safe:watch", [this] { run(); });
  replace_detector(nullptr, this);
}

FailureDetector::~FailureDetector() {
  replace_detector(this, nullptr);
  stopping_ = true;
  wake();
  thread_.join();
  close_gracefully();
}

void FailureDetector::connect(std::vector<Endpoint> endpoints,
                              std::function<bool(int)> has_exited) {
  const std::scoped_lock lock(mutex_);
  endpoints_ = std::move(endpoints);
  has_exited_ = std::move(has_exited);
  wake();
}

bool FailureDetector::connected() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(wanted_peers(), [&](int peer) { return fully_linked_to(peer); });
}

std::size_t FailureDetector::link_count() const {
  const std::scoped_lock lock(mutex_);
  return links_.size();
}

void FailureDetector::publish(std::string body) {
  const std::scoped_lock lock(mutex_);
  seen_[credentials_.job_rank].insert(++last_serial_);
  recent_notices_.push_back(
      encode(Frame{Frame::Kind::Notice, credentials_.job_rank, last_serial_, std::move(body)}));
  flood(recent_notices_.back());
  wake();
}

void FailureDetector::publish_exit_reason(std::string reason) {
  const std::scoped_lock lock(mutex_);
  update_state(credentials_.job_rank, {PeerState::Kind::Failed, std::move(reason)});
  wake();
}

void FailureDetector::send(int job_rank, std::string body) {
  const std::scoped_lock lock(mutex_);
  route(encode(Frame{Frame::Kind::Direct, credentials_.job_rank,
                     static_cast<std::uint64_t>(job_rank), std::move(body)}),
        job_rank);
  wake();
}

void FailureDetector::set_heartbeat(std::string body) {
  const std::scoped_lock lock(mutex_);
  heartbeat_ = encode(Frame{Frame::Kind::Heartbeat, credentials_.job_rank, 0, std::move(body)});
}

void FailureDetector::publish_exit_reason_in_signal(std::string_view reason) {
  signal_reason << reason;
  signal_reason_ready = true;
  wait_briefly(kExitReasonLimit, [] {
    bool have_all_sent = true;
    for (const FailureDetector* detector : live_detectors) {
      if (detector != nullptr && !detector->signal_reason_sent_) {
        detector->wake();
        have_all_sent = false;
      }
    }
    return have_all_sent;
  });
}

void FailureDetector::wake() const { eventfd_write(wakeup_.get(), 1); }

void FailureDetector::run() {
  while (!stopping_) {
    if (signal_reason_ready && !signal_reason_sent_) {
      publish_exit_reason(std::string(signal_reason.view()));
      signal_reason_sent_ = true;
    }
    std::vector<Frame> events;
    {
      const std::scoped_lock lock(mutex_);
      accept_links();
      // Read all links before checking any: a closed peer's Left state may be on another link.
      for (Link& link : links_) {
        read_frames(link);
      }
      for (Link& link : links_) {
        check_link(link);
      }
      std::erase_if(links_, [&](Link& link) {
        const bool handshake_expired =
            is_unauthenticated(link) && link.idle_time() > kHandshakeLimit;
        const bool peer_left =
            link.established() && peer_states_[link.peer()].kind == PeerState::Kind::Left;
        return link.closed() || handshake_expired || peer_left;
      });
      dial_missing_links();
      if (const auto now = Clock::now(); now >= next_heartbeat_) {
        flood(heartbeat_);
        next_heartbeat_ = now + std::chrono::duration_cast<Clock::duration>(heartbeat_interval_);
      }
      while (recent_notices_.size() > kRecentNotices) {
        recent_notices_.pop_front();
      }
      events.swap(unreported_);
    }
    std::ranges::for_each(events, observer_);
    wait_for_traffic();
  }
}

void FailureDetector::wait_for_traffic() {
  std::vector<pollfd> watched{{wakeup_.get(), POLLIN, 0}};
  Clock::duration pause{};
  {
    const std::scoped_lock lock(mutex_);
    // After a failed accept (out of descriptors) the listener stays readable, and poll would spin.
    watched.push_back({accept_failed_ ? -1 : listener_.fd(), POLLIN, 0});
    for (const Link& link : links_) {
      watched.push_back(link.wanted());
    }
    pause = std::max(next_heartbeat_ - Clock::now(), Clock::duration::zero());
    if (!redials_.empty()) {
      pause = std::min<Clock::duration>(pause, kRedialInterval);
    }
  }
  poll(watched.data(), watched.size(),
       static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(pause).count()));
  eventfd_t ignored = 0;
  eventfd_read(wakeup_.get(), &ignored);
}

void FailureDetector::accept_links() {
  for (std::size_t accepted = 0; accepted < kMaxUnauthenticated / 4; ++accepted) {
    UniqueFd socket = listener_.accept();
    accept_failed_ = !socket && errno != EAGAIN;
    if (!socket) {
      return;
    }
    // Evict the oldest. If it was a real peer, it will dial again.
    if (std::cmp_greater_equal(std::ranges::count_if(links_, is_unauthenticated),
                               kMaxUnauthenticated)) {
      links_.erase(std::ranges::find_if(links_, is_unauthenticated));
    }
    links_.emplace_back(credentials_, std::move(socket));
  }
}

void FailureDetector::read_frames(Link& link) {
  const bool was_trusted = link.trusted();
  while (const auto frame = link.receive()) {
    // A rank declared unreachable stays excluded, so ignore what it reports about others.
    if (peer_states_[link.peer()].kind != PeerState::Kind::Unreachable) {
      handle_frame(*frame, link);
    }
  }
  if (!was_trusted && carries_frames(link)) {
    replay_to(link);
  }
  if (!was_trusted && link.trusted() &&
      peer_states_[link.peer()].kind == PeerState::Kind::Unreachable) {
    link.reset_on_close();
  }
}

void FailureDetector::handle_frame(const std::string& encoded, const Link& from) try {
  auto frame = decode<Frame>(encoded);
  if (frame.job_rank < 0 || frame.job_rank >= credentials_.job_size) {
    return;
  }
  if (frame.kind == Frame::Kind::PeerState) {
    update_state(frame.job_rank, decode<PeerState>(frame.body));
  } else if (frame.kind == Frame::Kind::Direct &&
             std::cmp_not_equal(frame.serial, credentials_.job_rank)) {
    route(encoded, static_cast<int>(frame.serial % credentials_.job_size));
  } else if (frame.kind != Frame::Kind::Notice) {
    unreported_.push_back(std::move(frame));
  } else if (seen_[frame.job_rank].insert(frame.serial)) {
    flood(encoded, &from);
    recent_notices_.push_back(encoded);
    unreported_.push_back(std::move(frame));
  }
} catch (const Malformed&) {  // NOLINT(bugprone-empty-catch): drop the frame, keep the link
}

// Sends a newly linked peer what it may have missed.
void FailureDetector::replay_to(Link& link) {
  for (const std::string& notice : recent_notices_) {
    link.send(notice);
  }
  for (int job_rank = 0; job_rank < credentials_.job_size; ++job_rank) {
    if (!present(job_rank)) {
      link.send(state_frame(job_rank, peer_states_[job_rank]));
    }
  }
}

void FailureDetector::check_link(Link& link) {
  if (link.purpose() == Link::Purpose::Probe) {
    return;
  }
  const int peer = link.peer();
  if (link.established() && link.closed() && link.error() == 0) {
    suspect(peer, {PeerState::Kind::Died, ""});
  } else if (link.established() && carries_frames(link) && present(peer) && is_silent(peer)) {
    suspect(peer, silence());
  } else if (link.dialled() && !link.trusted() && link.error() == ECONNREFUSED) {
    auto& since_refusal = redials_[peer].since_refusal;
    since_refusal = since_refusal.value_or(Stopwatch());
  }
}

// There may be several links to one rank. Each must be read, or its idle time would stand still.
bool FailureDetector::is_silent(int job_rank) {
  const auto is_alive = [&](Link& link) {
    return link.peer() == job_rank && carries_frames(link) &&
           link.idle_time() <= peer_timeout_ + heartbeat_interval_;
  };
  return std::ranges::count_if(links_, is_alive) == 0;
}

void FailureDetector::dial_missing_links() {
  const std::vector<int> wanted = wanted_peers();
  std::erase_if(redials_, [&](const auto& entry) {
    return !contains(wanted, entry.first) || fully_linked_to(entry.first);
  });
  for (const int peer : wanted) {
    if (fully_linked_to(peer)) {
      continue;
    }
    Redial& redial = redials_[peer];
    if (linked_to(peer, Link::Purpose::Heartbeat, true)) {
      redial = {{}, redial.next, {}};
    }
    const Seconds refused = redial.since_refusal ? redial.since_refusal->elapsed() : 0s;
    if (refused > kRefusedUntilDead && has_exited_(peer)) {
      suspect(peer, {PeerState::Kind::Died, ""});
    } else if (refused > kRefusedUntilUnreachable) {
      suspect(peer, {PeerState::Kind::Unreachable, ""});
    } else if (redial.since_first.elapsed() > peer_timeout_ + heartbeat_interval_) {
      suspect(peer, silence());
    } else if (const auto now = Clock::now(); now >= redial.next) {
      redial.next = now + kRedialInterval;
      for (const Link::Purpose purpose : kLinksToEachPeer) {
        if (!linked_to(peer, purpose, false)) {
          links_.emplace_back(credentials_, peer, endpoints_[peer], purpose);
        }
      }
    }
  }
}

std::vector<int> FailureDetector::wanted_peers() const {
  const int size = credentials_.job_size;
  if (endpoints_.empty() || !present(credentials_.job_rank)) {
    return {};
  }
  std::vector<int> peers;
  for (int stride = 1; stride < size; stride *= 2) {
    for (int distance = stride; distance < size; ++distance) {
      if (const int peer = (credentials_.job_rank + distance) % size; present(peer)) {
        peers.push_back(peer);
        break;
      }
    }
  }
  return sorted_unique(peers);
}

bool FailureDetector::linked_to(int job_rank, Link::Purpose purpose, bool established) const {
  return std::ranges::any_of(links_, [&](const Link& link) {
    return link.peer() == job_rank && link.purpose() == purpose &&
           (link.established() || (!established && link.dialled()));
  });
}

bool FailureDetector::fully_linked_to(int job_rank) const {
  return std::ranges::all_of(kLinksToEachPeer,
                             [&](auto purpose) { return linked_to(job_rank, purpose, true); });
}

// Records a failure that this rank observed, unless this rank is itself out of the job.
void FailureDetector::suspect(int job_rank, const PeerState& peer_state) {
  if (present(credentials_.job_rank)) {
    update_state(job_rank, peer_state);
  }
}

PeerState FailureDetector::silence() const {
  return {PeerState::Kind::Unreachable, cat(peer_timeout_.count(), " s")};
}

void FailureDetector::update_state(int job_rank, const PeerState& peer_state) {
  if (peer_state.kind > peer_states_[job_rank].kind) {
    peer_states_[job_rank] = peer_state;
    flood(state_frame(job_rank, peer_state));
    unreported_.push_back({Frame::Kind::PeerState, job_rank, 0, encode(peer_state)});
    // We may go on without that rank, so it must never count us as dead and go on too.
    for (Link& link : links_) {
      if (link.peer() == job_rank && peer_state.kind == PeerState::Kind::Unreachable) {
        link.reset_on_close();
      }
    }
  }
}

void FailureDetector::flood(const std::string& encoded, const Link* except) {
  for (Link& link : links_) {
    if (&link != except && carries_frames(link)) {
      link.send(encoded);
    }
  }
}

// Takes the link that leads closest to the recipient, and avoids a rank that may be frozen. Every
// hop comes closer, so no frame can go round.
void FailureDetector::route(const std::string& encoded, int recipient) {
  const int size = credentials_.job_size;
  const auto distance = [&](int job_rank) { return (recipient - job_rank + size) % size; };
  Link* best = nullptr;
  int least_cost = 2 * size;
  for (Link& link : links_) {
    if (carries_frames(link) && distance(link.peer()) < distance(credentials_.job_rank)) {
      const bool is_doubtful = !present(link.peer()) || link.idle_time() > 2 * heartbeat_interval_;
      const int cost =
          link.peer() == recipient ? 0 : distance(link.peer()) + (is_doubtful ? size : 0);
      if (cost < least_cost) {
        least_cost = cost;
        best = &link;
      }
    }
  }
  if (best != nullptr) {
    best->send(encoded);
  }
}

// Closing a socket with unread data resets it, which drops unsent data. So we wait for each peer to
// close first, which it does once it has read our Left state.
void FailureDetector::close_gracefully() {
  update_state(credentials_.job_rank, {PeerState::Kind::Left, ""});
  const bool left = peer_states_[credentials_.job_rank].kind == PeerState::Kind::Left;
  std::erase_if(
      links_, [&](const Link& link) { return !left || !link.trusted() || !present(link.peer()); });
  for (Stopwatch waited; !links_.empty() && waited.elapsed() < kShutdownLimit;) {
    std::vector<pollfd> watched;
    for (Link& link : links_) {
      if (carries_frames(link)) {
        link.finish_sending();
      }
      watched.push_back(link.wanted());
    }
    poll(watched.data(), watched.size(), 20);
    std::erase_if(links_, [](Link& link) {
      while (link.receive()) {
      }
      return link.closed();
    });
  }
}

}  // namespace ucc_safe
