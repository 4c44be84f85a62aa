// One authenticated TCP connection between two ranks of a job. Not thread-safe.
#pragma once

#include <poll.h>

#include <optional>
#include <string>

#include "common/address.h"
#include "common/bytes.h"
#include "common/clock.h"
#include "common/hash.h"

namespace ucc_safe {

struct Credentials {
  Key token;  // the job's shared secret; never sent over a link
  int job_rank = 0;
  int job_size = 0;
};

// Carries frames (a 32-bit length, then that many bytes) once both ends have proved by challenge
// and response that they hold the token. Never blocks.
class Link {
 public:
  static constexpr std::size_t kMaxFrame = 256 * kKiB;

  enum class Purpose : std::uint8_t {
    Heartbeat,
    // Carries nothing. A killed process resets a connection that has unread data, as a firewall
    // might, but closes this one cleanly.
    Idle,
    Probe,
    Last = Probe
  };

  Link(const Credentials& credentials, int peer, const Endpoint& endpoint, Purpose purpose);
  Link(const Credentials& credentials, UniqueFd accepted);

  // Writes queued data, and returns the next received frame, if any. Empty frames are heartbeats,
  // which only reset idle_time().
  std::optional<std::string> receive();
  void send(std::string_view frame);  // requires trusted()
  void finish_sending();
  // From now on, even the end of this process resets the connection instead of closing it.
  void reset_on_close();

  pollfd wanted() const;  // what to poll for
  // The peer has proved that it holds the token.
  bool trusted() const { return stage_ >= Stage::Trusted; }
  // Both ends are authenticated. Only then is a closed link evidence about the peer.
  bool established() const { return stage_ == Stage::Established; }
  bool closed() const { return !socket_; }
  int error() const { return error_; }  // why it closed: an errno, or 0 for the end of the stream
  bool dialled() const { return dialled_; }
  int peer() const { return peer_; }
  Purpose purpose() const { return purpose_; }
  Seconds idle_time() { return idle_.elapsed(); }

 private:
  enum class Stage : std::uint8_t { AwaitHello, AwaitChallenge, AwaitProof, Trusted, Established };

  void advance_handshake(std::string_view frame);
  std::uint64_t proof(bool of_dialler) const;
  std::optional<std::string> read_frame();
  void flush();
  void close(int error);

  Credentials credentials_;
  UniqueFd socket_;
  Stage stage_;
  bool dialled_;
  int peer_ = -1;
  Purpose purpose_ = Purpose::Probe;
  int error_ = 0;
  std::uint64_t own_nonce_ = random_word();
  std::uint64_t peer_nonce_ = 0;
  std::string incoming_;
  std::string outgoing_;
  Stopwatch idle_;
};

}  // namespace ucc_safe
