#include "membership/link.h"

#include <array>
#include <cerrno>

#include "common/codec.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kMaxHandshakeFrame = 32;
constexpr std::size_t kMaxBacklog = 64 * kMiB;  // bounds the queue if a peer stops reading

struct Hello {
  int from = 0;
  int to = 0;
  Link::Purpose purpose = Link::Purpose::Probe;
  std::uint64_t nonce = 0;
  void fields(auto& io) { io(from, to, purpose, nonce); }
};

struct Challenge {
  std::uint64_t nonce = 0;
  std::uint64_t proof = 0;
  void fields(auto& io) { io(nonce, proof); }
};

void require(bool condition) {
  if (!condition) {
    throw Malformed("it comes from a stranger");
  }
}

}  // namespace

Link::Link(const Credentials& credentials, int peer, const Endpoint& endpoint, Purpose purpose)
    : credentials_(credentials),
      stage_(Stage::AwaitChallenge),
      dialled_(true),
      peer_(peer),
      purpose_(purpose) {
  socket_ = dial(endpoint);
  error_ = socket_ ? 0 : errno;
  send(encode(Hello{credentials.job_rank, peer, purpose, own_nonce_}));
}

Link::Link(const Credentials& credentials, UniqueFd accepted)
    : credentials_(credentials),
      socket_(std::move(accepted)),
      stage_(Stage::AwaitHello),
      dialled_(false) {}

std::optional<std::string> Link::receive() {
  flush();
  try {
    while (auto frame = read_frame()) {
      idle_ = {};
      if (!trusted()) {
        advance_handshake(*frame);
        continue;
      }
      stage_ = Stage::Established;
      if (!frame->empty()) {
        return frame;
      }
    }
  } catch (const Malformed&) {
    close(EPROTO);
  }
  return std::nullopt;
}

void Link::advance_handshake(std::string_view frame) {
  if (stage_ == Stage::AwaitHello) {
    const auto hello = decode<Hello>(frame);
    require(hello.to == credentials_.job_rank && hello.from >= 0 &&
            hello.from < credentials_.job_size && hello.from != hello.to);
    peer_ = hello.from;
    purpose_ = hello.purpose;
    peer_nonce_ = hello.nonce;
    send(encode(Challenge{own_nonce_, proof(false)}));
    stage_ = Stage::AwaitProof;
  } else if (stage_ == Stage::AwaitChallenge) {
    const auto challenge = decode<Challenge>(frame);
    peer_nonce_ = challenge.nonce;
    require(challenge.proof == proof(false));
    send(encode(proof(true)));
    stage_ = Stage::Trusted;
  } else {
    require(decode<std::uint64_t>(frame) == proof(true));
    send("");
    stage_ = Stage::Established;
  }
}

std::uint64_t Link::proof(bool of_dialler) const {
  const int self = credentials_.job_rank;
  Encoder transcript;
  if (dialled_) {
    transcript(of_dialler, purpose_, self, own_nonce_, peer_, peer_nonce_);
  } else {
    transcript(of_dialler, purpose_, peer_, peer_nonce_, self, own_nonce_);
  }
  return keyed_hash(credentials_.token, transcript.take());
}

std::optional<std::string> Link::read_frame() {
  while (socket_) {
    std::uint32_t length = 0;
    if (incoming_.size() >= sizeof length) {
      std::memcpy(&length, incoming_.data(), sizeof length);
      require(length <= (trusted() ? kMaxFrame : kMaxHandshakeFrame));
      if (incoming_.size() >= sizeof length + length) {
        std::string frame = incoming_.substr(sizeof length, length);
        incoming_.erase(0, sizeof length + length);
        return frame;
      }
    }
    std::array<char, 4 * kKiB> chunk;  // NOLINT(*-member-init)
    const ssize_t got = recv(socket_.get(), chunk.data(), chunk.size(), 0);
    if (got > 0) {
      incoming_.append(chunk.data(), got);
    } else if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
      break;
    } else {
      close(got == 0 ? error_ : errno);
    }
  }
  return std::nullopt;
}

void Link::send(std::string_view frame) {
  if (socket_ && frame.size() <= kMaxFrame && outgoing_.size() < kMaxBacklog) {
    outgoing_ += encode(std::string(frame));
    flush();
  }
}

void Link::flush() {
  while (socket_ && !outgoing_.empty()) {
    const ssize_t sent = ::send(socket_.get(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      outgoing_.erase(0, sent);
    } else if (errno == EAGAIN || errno == EINTR) {
      return;
    } else {
      // Do not close yet: the peer's last frames may still be unread.
      error_ = error_ != 0 ? error_ : errno;
      outgoing_.clear();
    }
  }
}

void Link::finish_sending() {
  flush();
  if (socket_ && outgoing_.empty()) {
    shutdown(socket_.get(), SHUT_WR);
  }
}

void Link::reset_on_close() {
  const linger at_once{1, 0};
  setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

pollfd Link::wanted() const {
  return {socket_.get(), static_cast<short>(POLLIN | (outgoing_.empty() ? 0 : POLLOUT)), 0};
}

void Link::close(int error) {
  error_ = error;
  socket_ = {};
}

}  // namespace ucc_safe
