#include "membership/failure_detector.h"

#include <sys/eventfd.h>

#include <cerrno>
#include <set>

#include "common/codec.h"
#include "common/error.h"

namespace ucc_safe {
namespace {

constexpr Seconds kLongestHeartbeat = 400ms;
constexpr auto kRedialInterval = 50ms;
constexpr int kRefusalsOfTheDead = 4;  // time enough for a goodbye to arrive by another way
constexpr Seconds kHandshakeLimit = 10s;
constexpr std::size_t kMaxStrangers = 64;
constexpr std::size_t kRecentNotices = 256;
constexpr Seconds kGoodbyeLimit = 500ms;
constexpr int kExitReasonLimitMs = 700;
constexpr Seconds kPauseThatTcpSurvives = 60s;
constexpr auto kDoubtAfterPause = 5s;

// Shared with signal handlers.
std::array<std::atomic<FailureDetector*>, 16> running{};
FixedText<8 * kKiB> signal_reason;
std::atomic<bool> signal_reason_ready{false};

void replace_running(FailureDetector* before, FailureDetector* after) {
  for (auto& slot : running) {
    if (FailureDetector* expected = before; slot.compare_exchange_strong(expected, after)) {
      return;
    }
  }
}

// Unlike Clock, it runs on while the host is suspended.
Seconds since_boot() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

std::string state_frame(int member, const PeerState& peer_state) {
  return encode(Frame{Frame::Kind::PeerState, member, 0, encode(peer_state)});
}

}  // namespace

FailureDetector::FailureDetector(Listener listener, const Credentials& credentials, Timing timing,
                                 Observer& observer)
    : credentials_(credentials),
      heartbeat_(std::clamp<Seconds>(timing.shortest_peer_timeout / 4, 5ms, kLongestHeartbeat)),
      peer_timeout_(timing.peer_timeout),
      observer_(observer),
      listener_(std::move(listener)),
      wakeup_([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); }),
      peer_states_(credentials.members),
      seen_(credentials.members) {
  check_system(wakeup_.get(), "eventfd");
  [[maybe_unused]] static const int kForgetInChild =
      pthread_atfork(nullptr, nullptr, [] { std::ranges::fill(running, nullptr); });
  thread_ = start_thread("ucc_safe:watch", [this] { run(); });
  replace_running(nullptr, this);
}

FailureDetector::~FailureDetector() {
  replace_running(this, nullptr);
  stopping_ = true;
  wake();
  thread_.join();
  say_goodbye();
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
  seen_[credentials_.member].insert(++serial_);
  recent_notices_.push_back(
      encode(Frame{Frame::Kind::Notice, credentials_.member, serial_, std::move(body)}));
  flood(recent_notices_.back());
  wake();
}

void FailureDetector::publish_exit_reason(std::string words) {
  const std::scoped_lock lock(mutex_);
  declare(credentials_.member, {PeerState::Kind::Failed, std::move(words)});
  wake();
}

void FailureDetector::publish_exit_reason_in_signal(std::string_view words) {
  signal_reason << words;
  signal_reason_ready = true;
  for (auto& slot : running) {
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
      doubts_resets_until_ = Clock::now() + kDoubtAfterPause;
    }
    if (signal_reason_ready && !signal_reason_sent_) {
      publish_exit_reason(std::string(signal_reason.view()));
      signal_reason_sent_ = true;
    }
    std::vector<Frame> value;
    {
      const std::scoped_lock lock(mutex_);
      accept_links();
      // Read everything before judging anything: a goodbye may wait on another link.
      for (Link& link : links_) {
        serve(link);
      }
      std::erase_if(links_, [&](Link& link) {
        judge(link);
        const bool stranger_stayed =
            !link.dialled() && !link.trusted() && link.silence() > kHandshakeLimit;
        const bool peer_left =
            link.established() && peer_states_[link.peer()].kind == PeerState::Kind::Left;
        return link.closed() || stranger_stayed || peer_left;
      });
      dial_missing_links();
      if (const auto now = Clock::now(); now >= next_heartbeat_) {
        flood("");
        next_heartbeat_ = now + std::chrono::duration_cast<Clock::duration>(heartbeat_);
      }
      while (recent_notices_.size() > kRecentNotices) {
        recent_notices_.pop_front();
      }
      value.swap(unreported_);
    }
    for (const Frame& frame : value) {
      if (frame.kind == Frame::Kind::PeerState) {
        observer_.on_peer_state(frame.member, decode<PeerState>(frame.body));
      } else {
        observer_.on_notice(frame.member, frame.body);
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
    // Out of descriptors, the listener would be ready for ever.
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
  const auto is_stranger = [](const Link& link) { return !link.dialled() && !link.trusted(); };
  for (std::size_t accepted = 0; accepted < kMaxStrangers / 4; ++accepted) {
    UniqueFd socket = listener_.accept();
    accept_failed_ = !socket && errno != EAGAIN;
    if (!socket) {
      return;
    }
    // A member that is dropped with the strangers dials again.
    if (std::cmp_greater_equal(std::ranges::count_if(links_, is_stranger), kMaxStrangers)) {
      links_.erase(std::ranges::find_if(links_, is_stranger));
    }
    links_.emplace_back(credentials_, std::move(socket));
  }
}

void FailureDetector::serve(Link& link) {
  const bool was_trusted = link.trusted();
  while (const auto frame = link.pump()) {
    // A member that was given up stays out, and its view of the others counts for nothing.
    if (peer_states_[link.peer()].kind != PeerState::Kind::Unreachable) {
      handle(*frame, link);
    }
  }
  if (!was_trusted && link.trusted() && link.purpose() == Link::Purpose::Heartbeat) {
    catch_up(link);
  }
}

void FailureDetector::handle(const std::string& encoded, const Link& from) try {
  auto frame = decode<Frame>(encoded);
  if (frame.member < 0 || frame.member >= credentials_.members) {
    return;
  }
  if (frame.kind == Frame::Kind::PeerState) {
    declare(frame.member, decode<PeerState>(frame.body));
  } else if (seen_[frame.member].insert(frame.serial)) {
    flood(encoded, &from);
    recent_notices_.push_back(encoded);
    unreported_.push_back(std::move(frame));
  }
} catch (const Malformed&) {  // NOLINT(bugprone-empty-catch): no reason to give up its sender
}

void FailureDetector::catch_up(Link& link) {
  for (const std::string& notice : recent_notices_) {
    link.send(notice);
  }
  for (int member = 0; member < credentials_.members; ++member) {
    if (!present(member)) {
      link.send(state_frame(member, peer_states_[member]));
    }
  }
}

void FailureDetector::judge(Link& link) {
  if (link.purpose() != Link::Purpose::Heartbeat) {
    return;
  }
  if (!link.established()) {
    if (link.dialled() && link.error() == ECONNREFUSED &&
        ++redials_[link.peer()].refusals >= kRefusalsOfTheDead) {
      accuse(link.peer(), PeerState::Kind::Died);
    }
  } else if (link.closed()) {
    // While this host was paused, a living peer's kernel may have given the connection up.
    const bool was_reset = link.error() == ECONNRESET || link.error() == EPIPE;
    const bool hung_up = link.error() == 0 || (was_reset && Clock::now() >= doubts_resets_until_);
    accuse(link.peer(), hung_up ? PeerState::Kind::Died : PeerState::Kind::Unreachable);
  } else if (link.silence() > peer_timeout_ + heartbeat_) {
    accuse(link.peer(), PeerState::Kind::Unreachable);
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
    if (redial.since_first.elapsed() > peer_timeout_ + heartbeat_) {
      accuse(peer, PeerState::Kind::Unreachable);
    } else if (const auto now = Clock::now(); now >= redial.next && !linked_to(peer, false)) {
      links_.emplace_back(credentials_, peer, endpoints_[peer], Link::Purpose::Heartbeat);
      redial.next = now + kRedialInterval;
    }
  }
}

std::vector<int> FailureDetector::wanted_peers() const {
  const int size = credentials_.members;
  if (endpoints_.empty() || !present(credentials_.member)) {
    return {};
  }
  std::set<int> peers;
  for (int stride = 1; stride < size; stride *= 2) {
    for (int distance = stride; distance < size; ++distance) {
      if (const int peer = (credentials_.member + distance) % size; present(peer)) {
        peers.insert(peer);
        break;
      }
    }
  }
  return {peers.begin(), peers.end()};
}

bool FailureDetector::linked_to(int member, bool established) const {
  return std::ranges::any_of(links_, [&](const Link& link) {
    return link.peer() == member && link.purpose() == Link::Purpose::Heartbeat &&
           (link.established() || (!established && link.dialled()));
  });
}

void FailureDetector::accuse(int member, PeerState::Kind kind) {
  if (present(credentials_.member)) {
    declare(member, {kind, kind == PeerState::Kind::Unreachable
                               ? (peer_timeout_ == kForever ? "as long as TCP waits"
                                                            : cat(peer_timeout_.count(), " s"))
                               : ""});
  }
}

void FailureDetector::declare(int member, const PeerState& peer_state) {
  if (peer_state.kind > peer_states_[member].kind) {
    peer_states_[member] = peer_state;
    flood(state_frame(member, peer_state));
    unreported_.push_back({Frame::Kind::PeerState, member, 0, encode(peer_state)});
  }
}

void FailureDetector::flood(const std::string& encoded, const Link* except) {
  for (Link& link : links_) {
    if (&link != except && link.trusted() && link.purpose() == Link::Purpose::Heartbeat) {
      link.send(encoded);
    }
  }
}

// Closing a socket with unread data resets it, which drops what was not yet sent. So each peer
// hangs up first, when it has read the goodbye.
void FailureDetector::say_goodbye() {
  declare(credentials_.member, {PeerState::Kind::Left, ""});
  const bool left = peer_states_[credentials_.member].kind == PeerState::Kind::Left;
  std::erase_if(
      links_, [&](const Link& link) { return !left || !link.trusted() || !present(link.peer()); });
  for (Stopwatch waited; !links_.empty() && waited.elapsed() < kGoodbyeLimit;) {
    std::vector<pollfd> watched;
    for (Link& link : links_) {
      link.finish_sending();
      watched.push_back(link.wanted());
    }
    poll(watched.data(), watched.size(), 20);
    std::erase_if(links_, [](Link& link) {
      while (link.pump()) {
      }
      return link.closed();
    });
  }
}

}  // namespace ucc_safe
