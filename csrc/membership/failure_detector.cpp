#include "membership/failure_detector.h"

#include <sys/eventfd.h>

#include <cerrno>
#include <set>

#include "common/codec.h"
#include "common/error.h"

namespace ucc_safe {
namespace {

constexpr Seconds kMaxHeartbeatInterval = 400ms;
constexpr auto kRedialInterval = 50ms;
// More than one, so that news of a clean exit has time to arrive over another link.
constexpr int kRefusalsUntilDead = 4;
constexpr Seconds kHandshakeLimit = 10s;
constexpr std::size_t kMaxUnauthenticated = 64;
constexpr std::size_t kRecentNotices = 256;
constexpr Seconds kShutdownLimit = 500ms;
constexpr int kExitReasonLimitMs = 700;
constexpr Seconds kPauseThatTcpSurvives = 60s;
constexpr auto kResetGracePeriod = 5s;

// Shared with signal handlers.
std::array<std::atomic<FailureDetector*>, 16> live_detectors{};
FixedText<8 * kKiB> signal_reason;
std::atomic<bool> signal_reason_ready{false};

void replace_detector(FailureDetector* before, FailureDetector* after) {
  for (auto& slot : live_detectors) {
    if (FailureDetector* expected = before; slot.compare_exchange_strong(expected, after)) {
      return;
    }
  }
}

// Unlike Clock, this keeps counting while the host is suspended.
Seconds since_boot() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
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
                                 Observer& observer)
    : credentials_(credentials),
      heartbeat_interval_(
          std::clamp<Seconds>(timing.shortest_peer_timeout / 4, 5ms, kMaxHeartbeatInterval)),
      peer_timeout_(timing.peer_timeout),
      observer_(observer),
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

void FailureDetector::connect(std::vector<Endpoint> endpoints) {
  const std::scoped_lock lock(mutex_);
  endpoints_ = std::move(endpoints);
  wake();
}

bool FailureDetector::connected() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(wanted_peers(), [&](int peer) { return linked_to(peer, true); });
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

void FailureDetector::publish_exit_reason_in_signal(std::string_view reason) {
  signal_reason << reason;
  signal_reason_ready = true;
  for (auto& slot : live_detectors) {
    if (const FailureDetector* detector = slot.load()) {
      detector->wake();
      for (int waited_ms = 0; waited_ms < kExitReasonLimitMs && !detector->signal_reason_sent_;
           ++waited_ms) {
        poll(nullptr, 0, 1);
      }
    }
  }
}

void FailureDetector::wake() const { eventfd_write(wakeup_.get(), 1); }

void FailureDetector::run() {
  for (Seconds last_pass = since_boot(); !stopping_;) {
    if (const Seconds now = since_boot();
        now - std::exchange(last_pass, now) > std::min(peer_timeout_, kPauseThatTcpSurvives)) {
      reset_grace_until_ = Clock::now() + kResetGracePeriod;
    }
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
      std::erase_if(links_, [&](Link& link) {
        check_link(link);
        const bool handshake_expired =
            is_unauthenticated(link) && link.idle_time() > kHandshakeLimit;
        const bool peer_left =
            link.established() && peer_states_[link.peer()].kind == PeerState::Kind::Left;
        return link.closed() || handshake_expired || peer_left;
      });
      dial_missing_links();
      if (const auto now = Clock::now(); now >= next_heartbeat_) {
        flood("");
        next_heartbeat_ = now + std::chrono::duration_cast<Clock::duration>(heartbeat_interval_);
      }
      while (recent_notices_.size() > kRecentNotices) {
        recent_notices_.pop_front();
      }
      events.swap(unreported_);
    }
    for (const Frame& frame : events) {
      if (frame.kind == Frame::Kind::PeerState) {
        observer_.on_peer_state(frame.job_rank, decode<PeerState>(frame.body));
      } else {
        observer_.on_notice(frame.job_rank, frame.body);
      }
    }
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
}

void FailureDetector::handle_frame(const std::string& encoded, const Link& from) try {
  auto frame = decode<Frame>(encoded);
  if (frame.job_rank < 0 || frame.job_rank >= credentials_.job_size) {
    return;
  }
  if (frame.kind == Frame::Kind::PeerState) {
    update_state(frame.job_rank, decode<PeerState>(frame.body));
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
  if (link.purpose() != Link::Purpose::Heartbeat) {
    return;
  }
  if (!link.established()) {
    if (link.dialled() && link.error() == ECONNREFUSED &&
        ++redials_[link.peer()].refusals >= kRefusalsUntilDead) {
      suspect(link.peer(), PeerState::Kind::Died);
    }
  } else if (link.closed()) {
    // While this host was paused, a live peer's kernel may have dropped the connection. So a reset
    // soon after a pause does not prove death.
    const bool was_reset = link.error() == ECONNRESET || link.error() == EPIPE;
    const bool peer_closed = link.error() == 0 || (was_reset && Clock::now() >= reset_grace_until_);
    suspect(link.peer(), peer_closed ? PeerState::Kind::Died : PeerState::Kind::Unreachable);
  } else if (link.idle_time() > peer_timeout_ + heartbeat_interval_) {
    suspect(link.peer(), PeerState::Kind::Unreachable);
  }
}

void FailureDetector::dial_missing_links() {
  const std::vector<int> wanted = wanted_peers();
  std::erase_if(redials_, [&](const auto& entry) {
    return !contains(wanted, entry.first) || linked_to(entry.first, true);
  });
  for (const int peer : wanted) {
    if (linked_to(peer, true)) {
      continue;
    }
    Redial& redial = redials_[peer];
    if (redial.since_first.elapsed() > peer_timeout_ + heartbeat_interval_) {
      suspect(peer, PeerState::Kind::Unreachable);
    } else if (const auto now = Clock::now(); now >= redial.next && !linked_to(peer, false)) {
      links_.emplace_back(credentials_, peer, endpoints_[peer], Link::Purpose::Heartbeat);
      redial.next = now + kRedialInterval;
    }
  }
}

std::vector<int> FailureDetector::wanted_peers() const {
  const int size = credentials_.job_size;
  if (endpoints_.empty() || !present(credentials_.job_rank)) {
    return {};
  }
  std::set<int> peers;
  for (int stride = 1; stride < size; stride *= 2) {
    for (int distance = stride; distance < size; ++distance) {
      if (const int peer = (credentials_.job_rank + distance) % size; present(peer)) {
        peers.insert(peer);
        break;
      }
    }
  }
  return {peers.begin(), peers.end()};
}

bool FailureDetector::linked_to(int job_rank, bool established) const {
  return std::ranges::any_of(links_, [&](const Link& link) {
    return link.peer() == job_rank && link.purpose() == Link::Purpose::Heartbeat &&
           (link.established() || (!established && link.dialled()));
  });
}

// Records a failure that this rank observed, unless this rank is itself out of the job.
void FailureDetector::suspect(int job_rank, PeerState::Kind kind) {
  if (!present(credentials_.job_rank)) {
    return;
  }
  PeerState state{kind, ""};
  if (kind == PeerState::Kind::Unreachable) {
    state.detail =
        peer_timeout_ == kForever ? "as long as TCP waits" : cat(peer_timeout_.count(), " s");
  }
  update_state(job_rank, state);
}

void FailureDetector::update_state(int job_rank, const PeerState& peer_state) {
  if (peer_state.kind > peer_states_[job_rank].kind) {
    peer_states_[job_rank] = peer_state;
    flood(state_frame(job_rank, peer_state));
    unreported_.push_back({Frame::Kind::PeerState, job_rank, 0, encode(peer_state)});
  }
}

void FailureDetector::flood(const std::string& encoded, const Link* except) {
  for (Link& link : links_) {
    if (&link != except && carries_frames(link)) {
      link.send(encoded);
    }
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
      link.finish_sending();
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
