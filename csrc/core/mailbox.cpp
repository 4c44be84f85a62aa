#include "core/mailbox.h"

#include <numeric>

namespace ucc_safe {
namespace {

constexpr std::size_t kWithOffer = 32 * kKiB;
constexpr std::size_t kWindow = 4 * kMiB;
constexpr std::size_t kPieceForSelf = 256 * kKiB;

bool matches(const Call& recv, int peer, int tag) {
  return recv.envelope.tag == tag &&
         (recv.envelope.peer == peer || recv.envelope.peer == Call::kAnyPeer);
}

// A Lamport clock, for all groups of the process. Returns a time above `seen` and all earlier ones.
std::uint64_t tick(std::uint64_t seen) {
  static std::atomic<std::uint64_t> clock{0};
  std::uint64_t now = clock;
  while (!clock.compare_exchange_weak(now, std::max(now, seen) + 1)) {
  }
  return std::max(now, seen) + 1;
}

void require(bool condition) {
  if (!condition) {
    throw EngineError("it delivered a frame that belongs to no message");
  }
}

}  // namespace

Mailbox::Mailbox(const Party& party, const Route& route) : party_(party), peers_(party.size()) {
  const auto connect = [&](Line& line, Engine& engine, std::vector<int> members) {
    line.owner = this;
    line.channel = &engine.channel();
    line.members = std::move(members);
    for (int place = 0; place < std::ssize(line.members); ++place) {
      peers_[line.members[place]] = {&line, place};
    }
  };
  std::vector<int> everyone(party.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  connect(wide_, *route.wide.engine, std::move(everyone));
  if (route.near.engine != nullptr) {
    connect(near_, *route.near.engine, find_island(route.islands, party.rank).first);
  }
}

void Mailbox::post(CallPtr owned) {
  Call& call = *owned;
  pending_.emplace(call.number(), std::move(owned));
  if (call.signature.kind == CallKind::Send) {
    call.held || !held_.empty() ? held_.push_back(&call) : offer(call);
    return;
  }
  const auto offer = std::ranges::find_if(
      unexpected_, [&](const Unexpected& one) { return matches(call, one.peer, one.header.tag); });
  if (offer == unexpected_.end()) {
    unmatched_.push_back(&call);
  } else {
    match(call, offer->peer, offer->header, offer->body);
    unexpected_.erase(offer);
  }
}

void Mailbox::offer(Call& send) {
  const Call::Envelope& envelope = send.envelope;
  notes_[envelope.peer].push_back(
      {{envelope.may_bypass ? Header::Kind::OfferWithBypass : Header::Kind::Offer, envelope.tag,
        send.number(), envelope.data.size(), send.signature.count, send.signature.dtype},
       &send});
}

bool Mailbox::poll() {
  for (; !held_.empty() && !held_.front()->held; held_.pop_front()) {
    offer(*held_.front());
  }
  collect_bypassed();
  bool advanced = wide_.channel->poll(wide_);
  advanced |= near_.channel != nullptr && near_.channel->poll(near_);
  advanced |= send_notes();
  advanced |= send_data();
  collect_receipts();
  return advanced || !finished_.empty();
}

std::vector<CallPtr> Mailbox::take_finished() { return std::exchange(finished_, {}); }

void Mailbox::receive(int peer, ConstBytes frame) {
  Header header;
  require(frame.size() >= sizeof header);
  std::memcpy(&header, frame.data(), sizeof header);
  absorb(peer, header, frame.subspan(sizeof header));
}

void Mailbox::absorb(int peer, const Header& header, ConstBytes body) {
  switch (header.kind) {
    case Header::Kind::Offer:
    case Header::Kind::OfferWithBypass: break;
    case Header::Kind::Accept:
    case Header::Kind::Refuse:
    case Header::Kind::Data: return hear_sender(peer, header, body);
    default: return hear_receiver(peer, header);
  }
  const auto recv = std::ranges::find_if(
      unmatched_, [&](Call* call) { return matches(*call, peer, header.tag); });
  if (recv == unmatched_.end()) {
    unexpected_.push_back({peer, header, {body.begin(), body.end()}});
  } else {
    match(**recv, peer, header, body);
    unmatched_.erase(recv);
  }
}

void Mailbox::match(Call& recv, int peer, const Header& offer, ConstBytes body) {
  if (offer.bytes != recv.envelope.data.size() || offer.dtype != recv.signature.dtype) {
    throw Error(mismatch(recv, peer, offer));
  }
  recv.envelope.peer = peer;
  receiving_[{peer, offer.message}] = {&recv};
  if (offer.kind == Header::Kind::OfferWithBypass && recv.envelope.may_bypass &&
      recv.reserve_bypass()) {
    note(recv, Header::Kind::Propose, offer.message, tick(0));
  } else {
    hear_sender(peer, {Header::Kind::Data, 0, offer.message, 0, 0, {}}, body);
  }
}

void Mailbox::hear_sender(int peer, const Header& header, ConstBytes body) {
  const auto found = receiving_.find({peer, header.message});
  require(found != receiving_.end());
  Transfer& transfer = found->second;
  Call& recv = *transfer.call;
  recv.moved = true;
  if (header.kind == Header::Kind::Accept) {
    tick(recv.envelope.stamp = header.bytes);
    decide_bypass(recv, true);
    bypassing_.push_back({&recv, header.message});
    receiving_.erase(found);
    return;
  }
  decide_bypass(recv, false);  // a refusal then counts as a frame without data
  const Bytes data = recv.envelope.data;
  require(header.bytes == transfer.moved && body.size() <= data.size() - transfer.moved);
  copy_bytes(data.data() + transfer.moved, body);
  transfer.moved += body.size();
  if (transfer.moved == data.size()) {
    note(recv, Header::Kind::Done, header.message);
    receiving_.erase(found);
  } else if (transfer.granted < std::min(data.size(), transfer.moved + kWindow / 2)) {
    transfer.granted = std::min(data.size(), transfer.moved + kWindow);
    note(recv, Header::Kind::Grant, header.message, transfer.granted);
  }
}

void Mailbox::hear_receiver(int peer, const Header& header) {
  const auto found = pending_.find(header.message);
  require(found != pending_.end() && found->second->signature.kind == CallKind::Send &&
          found->second->envelope.peer == peer);
  Call& send = *found->second;
  if (header.kind == Header::Kind::Propose) {
    require(send.envelope.may_bypass);
    const bool taken = send.reserve_bypass();
    send.envelope.stamp = taken ? tick(header.bytes) : 0;
    decide_bypass(send, taken);
    note(send, taken ? Header::Kind::Accept : Header::Kind::Refuse, header.message,
         send.envelope.stamp);
  } else if (header.kind == Header::Kind::Done) {
    sending_.erase(header.message);
    send.held ? bypassing_.push_back({&send, header.message}) : finish(send);
  } else {
    require(header.kind == Header::Kind::Grant && header.bytes <= send.envelope.data.size());
    decide_bypass(send, false);
    sending_.try_emplace(header.message, Transfer{&send}).first->second.granted = header.bytes;
  }
}

void Mailbox::note(Call& call, Header::Kind kind, std::uint64_t message, std::uint64_t bytes) {
  notes_[call.envelope.peer].push_back({{kind, 0, message, bytes, 0, {}}, &call});
}

void Mailbox::decide_bypass(Call& call, bool taken) {
  if (std::exchange(call.envelope.may_bypass, false)) {
    call.on_bypass_decided(taken);
  }
}

bool Mailbox::transmit(int peer, const Header& header, ConstBytes body) {
  if (peer == party_.rank) {
    absorb(peer, header, body);
    return true;
  }
  Peer& to = peers_[peer];
  const bool sent = to.line->channel->try_send(to.place, bytes_of(header), body);
  to.frames_sent += sent ? 1 : 0;
  return sent;
}

bool Mailbox::send_notes() {
  bool advanced = false;
  for (auto& [peer, notes] : notes_) {
    for (; !notes.empty(); notes.pop_front()) {
      const Note next = notes.front();
      const bool with_body = next.header.kind == Header::Kind::Offer &&
                             next.header.bytes <= std::min(kWithOffer, max_body(peer));
      if (!transmit(peer, next.header, with_body ? next.call->envelope.data : Bytes())) {
        break;
      }
      advanced = true;
      if (next.header.kind == Header::Kind::Done) {
        receipts_.push_back({next.call, peers_[peer].frames_sent});
      }
    }
  }
  std::erase_if(notes_, [](const auto& entry) { return entry.second.empty(); });
  return advanced;
}

bool Mailbox::send_data() {
  bool advanced = false;
  for (auto& [message, transfer] : sending_) {
    const Call::Envelope& envelope = transfer.call->envelope;
    const ConstBytes piece =
        window(envelope.data.first(transfer.granted), transfer.moved, max_body(envelope.peer));
    if (!piece.empty() && !transfer.call->held &&
        transmit(envelope.peer, {Header::Kind::Data, 0, message, transfer.moved, 0, {}}, piece)) {
      transfer.moved += piece.size();
      transfer.call->moved = advanced = true;
    }
  }
  return advanced;
}

void Mailbox::collect_bypassed() {
  std::erase_if(bypassing_, [&](const Bypassing& one) {
    if (one.call->held) {
      return false;
    }
    one.call->signature.kind == CallKind::Send ? finish(*one.call)
                                               : note(*one.call, Header::Kind::Done, one.message);
    return true;
  });
}

// A recv finishes only when its sender is sure to hear of it.
void Mailbox::collect_receipts() {
  std::erase_if(receipts_, [&](const Receipt& receipt) {
    const int peer = receipt.call->envelope.peer;
    const Peer& to = peers_[peer];
    if (peer != party_.rank &&
        to.line->channel->unflushed(to.place) > to.frames_sent - receipt.frame) {
      return false;
    }
    finish(*receipt.call);
    return true;
  });
}

void Mailbox::finish(Call& call) {
  finished_.push_back(std::move(pending_.extract(call.number()).mapped()));
}

std::size_t Mailbox::max_body(int peer) const {
  return peer == party_.rank ? kPieceForSelf
                             : peers_[peer].line->channel->max_frame() - sizeof(Header);
}

Failure Mailbox::mismatch(const Call& recv, int peer, const Header& offer) const {
  const int sender = party_.ranks[peer];
  const int receiver = party_.own_global_rank();
  std::vector<int> ranks{std::min(sender, receiver), std::max(sender, receiver)};
  ranks.resize(sender == receiver ? 1 : 2);
  return {
      Failure::Kind::Mismatch, ranks,
      cat("ranks disagree on a message with tag ", offer.tag, " in group \"", party_.name,
          "\"\n  rank ", sender, ": send of ", offer.count, " x ", offer.dtype.view(), "\n  rank ",
          receiver, ": recv of ", recv.signature.count, " x ", recv.signature.dtype.view())};
}

}  // namespace ucc_safe
