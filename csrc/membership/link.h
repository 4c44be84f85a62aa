// One authenticated TCP connection between two members of a job. Not thread-safe.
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
  Key token;  // the job's secret; it never crosses a link
  int member = 0;
  int members = 0;
};

// Carries frames, each a 32-bit length and that many bytes, once both ends have answered a
// challenge with the token. Never blocks.
class Link {
 public:
  static constexpr std::size_t kMaxFrame = 256 * kKiB;

  enum class Purpose : std::uint8_t { Heartbeat, Probe, Last = Probe };

  Link(const Credentials& credentials, int peer, const Endpoint& endpoint, Purpose purpose);
  Link(const Credentials& credentials, UniqueFd accepted);

  // Writes what is queued, and returns the next frame that has arrived. Empty frames are
  // heartbeats, which only reset silence().
  std::optional<std::string> pump();
  void send(std::string_view frame);  // once trusted()
  void finish_sending();

  pollfd wanted() const;
  bool trusted() const { return stage_ >= Stage::Trusted; }
  // Both ends trust each other. Only from then on does a closed link say anything about the peer.
  bool established() const { return stage_ == Stage::Established; }
  bool closed() const { return !socket_; }
  int error() const { return error_; }  // why it closed: an errno, or 0 for the end of the stream
  bool dialled() const { return dialled_; }
  int peer() const { return peer_; }
  Purpose purpose() const { return purpose_; }
  Seconds silence() { return silence_.elapsed(); }

 private:
  enum class Stage : std::uint8_t { AwaitHello, AwaitChallenge, AwaitProof, Trusted, Established };

  void shake_hands(std::string_view frame);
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
  Stopwatch silence_;
};

}  // namespace ucc_safe
