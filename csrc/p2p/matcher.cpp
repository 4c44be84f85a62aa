#include "p2p/matcher.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kMaxInlineBytes = 32 * kKiB;
// The most inline data that a rank has to buffer for receives that it has not posted yet.
constexpr std::size_t kMaxEarlyBytes = 16 * kMiB;
constexpr std::size_t kWindow = 4 * kMiB;
constexpr std::size_t kChunkForSelf = 256 * kKiB;

// The earliest entry with this tag and peer, or end().
auto first_of(auto& by_key, int tag, int peer) {
  const auto found = by_key.lower_bound({tag, peer, 0});
  const bool matches = found != by_key.end() && std::get<0>(found->first) == tag &&
                       std::get<1>(found->first) == peer;
  return matches ? found : by_key.end();
}

auto earlier_of(auto& by_key, auto a, auto b) {
  return a == by_key.end() || (b != by_key.end() && std::get<2>(b->first) < std::get<2>(a->first))
             ? b
             : a;
}

// The earliest entry with this tag, from any peer.
auto first_of(auto& by_key, int tag) {
  auto first = by_key.end();
  for (auto next = by_key.lower_bound({tag, 0, 0});
       next != by_key.end() && std::get<0>(next->first) == tag;
       next = by_key.lower_bound({tag, std::get<1>(next->first) + 1, 0})) {
    first = earlier_of(by_key, first, next);
  }
  return first;
}

std::string describe_end(const Call& call) {
  const Signature& signature = call.signature;
  return cat(call_name(signature.kind), " of ", signature.count, " x ", signature.dtype.view(),
             signature.shape.text(), ",", call.origin.text());
}

bool can_connect(std::uint64_t device, std::uint64_t other) {
  return device != 0 && other != 0 && device != other;
}

void require(bool condition) {
  if (!condition) {
    throw EngineError("it delivered a frame that belongs to no message");
  }
}

}  // namespace

P2PMatcher::P2PMatcher(const GroupInfo& group_info, const Topology& topology)
    : group_info_(group_info), peers_(group_info.size()) {
  const auto connect = [&](ChannelMap& map, Engine& engine, std::vector<int> ranks) {
    map.owner = this;
    map.channel = &engine.channel();
    map.ranks = std::move(ranks);
    for (int index = 0; index < std::ssize(map.ranks); ++index) {
      peers_[map.ranks[index]] = {&map, index};
    }
  };
  connect(inter_node_, *topology.inter_node.engine, indices(group_info.size()));
  if (topology.intra_node.engine != nullptr) {
    connect(intra_node_, *topology.intra_node.engine,
            find_node(topology.nodes, group_info.rank).first);
  }
}

void P2PMatcher::post(CallPtr owned) {
  Call& call = *owned;
  pending_.emplace(call.number(), std::move(owned));
  if (call.signature.kind == CallKind::Send) {
    return queue_request(
        call, call.envelope.launched ? Header::Kind::LaunchedOffer : Header::Kind::Offer);
  }
  if (call.envelope.connects) {
    return queue_request(call, Header::Kind::Connect);
  }
  const int tag = call.envelope.tag;
  const int peer = call.envelope.peer;
  const auto offer =
      peer == Call::kAnyPeer ? first_of(unexpected_, tag) : first_of(unexpected_, tag, peer);
  if (offer == unexpected_.end()) {
    unmatched_[{tag, peer, call.number()}] = &call;
  } else {
    match(call, offer->second.peer, offer->second.header, offer->second.body);
    unexpected_.erase(offer);
  }
}

void P2PMatcher::queue_request(Call& call, Header::Kind kind) {
  const Call::Envelope& envelope = call.envelope;
  control_frames_[envelope.peer].push_back(
      {{kind, envelope.tag, call.number(), envelope.data.size(), call.signature.dtype,
        call.signature.shape, envelope.device},
       &call});
}

bool P2PMatcher::poll(bool stalled) {
  bool advanced = inter_node_.channel->poll(inter_node_);
  advanced |= intra_node_.channel != nullptr && intra_node_.channel->poll(intra_node_);
  answer_requests(stalled);
  collect_launched();
  advanced |= send_control_frames();
  advanced |= send_data();
  collect_acks();
  return advanced || !finished_.empty();
}

std::vector<CallPtr> P2PMatcher::take_finished() { return std::exchange(finished_, {}); }

void P2PMatcher::receive(int peer, ConstBytes frame) {
  Header header;
  require(frame.size() >= sizeof header);
  std::memcpy(&header, frame.data(), sizeof header);
  dispatch(peer, header, frame.subspan(sizeof header));
}

void P2PMatcher::dispatch(int peer, const Header& header, ConstBytes body) {
  switch (header.kind) {
    case Header::Kind::Offer:
    case Header::Kind::LaunchedOffer: break;
    case Header::Kind::Data: return on_data(peer, header, body);
    case Header::Kind::Connect: return requests_.push_back({peer, header, {}});
    case Header::Kind::Accept:
    case Header::Kind::Decline: return on_connect_reply(peer, header);
    case Header::Kind::Mismatch:
      throw Error(mismatch(find_call(peer, header, CallKind::Send), body));
    default: return on_receiver_frame(peer, header);
  }
  const auto recv = earlier_of(unmatched_, first_of(unmatched_, header.tag, peer),
                               first_of(unmatched_, header.tag, Call::kAnyPeer));
  if (recv == unmatched_.end()) {
    unexpected_[{header.tag, peer, ++arrivals_}] = {peer, header, {body.begin(), body.end()}};
  } else {
    match(*recv->second, peer, header, body);
    unmatched_.erase(recv);
  }
}

void P2PMatcher::match(Call& recv, int peer, const Header& offer, ConstBytes body) {
  recv.envelope.peer = peer;
  recv.is_matched_ = true;
  ++peers_[peer].recvs_matched;
  if (offer.bytes != recv.envelope.data.size() || offer.dtype != recv.signature.dtype ||
      !offer.shape.fits(recv.signature.shape)) {
    return queue_control(recv, Header::Kind::Mismatch, offer.message);
  }
  if (offer.kind != Header::Kind::LaunchedOffer) {
    if (!recv.envelope.launched && !can_connect(recv.envelope.device, offer.device)) {
      receiving_[{peer, offer.message}] = {&recv};
      return on_data(peer, {Header::Kind::Data, 0, offer.message}, body);
    }
    queue_control(recv, Header::Kind::Direct, offer.message);
  }
  recv.envelope.launched ? recv.on_matched() : go_direct(recv);
  launching_.push_back({&recv, offer.message});
}

void P2PMatcher::on_data(int peer, const Header& header, ConstBytes body) {
  const auto found = receiving_.find({peer, header.message});
  require(found != receiving_.end());
  Transfer& transfer = found->second;
  Call& recv = *transfer.call;
  recv.made_progress = true;
  const Bytes data = recv.envelope.data;
  require(header.bytes == transfer.offset && body.size() <= data.size() - transfer.offset);
  copy_bytes(data.data() + transfer.offset, body);
  transfer.offset += body.size();
  if (transfer.offset == data.size()) {
    queue_control(recv, Header::Kind::Done, header.message);
    receiving_.erase(found);
  } else if (transfer.granted < std::min(data.size(), transfer.offset + kWindow / 2)) {
    transfer.granted = std::min(data.size(), transfer.offset + kWindow);
    queue_control(recv, Header::Kind::Grant, header.message, transfer.granted);
  }
}

Call& P2PMatcher::find_call(int peer, const Header& header, CallKind kind) {
  const auto found = pending_.find(header.message);
  require(found != pending_.end() && found->second->signature.kind == kind &&
          found->second->envelope.peer == peer);
  return *found->second;
}

void P2PMatcher::on_receiver_frame(int peer, const Header& header) {
  Call& send = find_call(peer, header, CallKind::Send);
  if (header.kind == Header::Kind::Direct) {
    go_direct(send);
  } else if (header.kind == Header::Kind::Done) {
    sending_.erase(header.message);
    peers_[peer].inline_bytes -= std::exchange(send.envelope.inline_bytes, 0);
    send.awaits_launch ? launching_.push_back({&send, header.message}) : finish(send);
  } else {
    require(header.kind == Header::Kind::Grant && header.bytes <= send.envelope.data.size());
    send.on_granted();
    sending_.try_emplace(header.message, Transfer{&send}).first->second.granted = header.bytes;
  }
}

void P2PMatcher::on_connect_reply(int peer, const Header& header) {
  Call& request = find_call(peer, header, CallKind::Recv);
  require(request.envelope.connects);
  if (header.kind == Header::Kind::Accept) {
    go_direct(request);
  }
  launching_.push_back({&request, header.message});
}

void P2PMatcher::queue_control(Call& call, Header::Kind kind, std::uint64_t message,
                               std::uint64_t bytes) {
  control_frames_[call.envelope.peer].push_back({{kind, 0, message, bytes}, &call});
}

void P2PMatcher::go_direct(Call& call) {
  if (direct_path_ == nullptr) {
    const int self = group_info_.own_global_rank();
    throw Error(Failure::Kind::Aborted, {self},
                cat("rank ", self, " destroyed the group before a message had reached its GPU"));
  }
  if (call.signature.device == DeviceKind::Cpu) {
    call.envelope.relay.assign(call.envelope.data.begin(), call.envelope.data.end());
  }
  call.awaits_launch = true;
  direct_path_->carry(pending_.at(call.number()));
}

void P2PMatcher::answer_requests(bool stalled) {
  std::erase_if(requests_, [&](const Unexpected& request) {
    const auto is_for_it = [&](const auto& one) {
      return one.second->envelope.peer == request.peer;
    };
    if (direct_path_ == nullptr && !stalled && std::ranges::none_of(pending_, is_for_it)) {
      return false;
    }
    const bool accepted =
        direct_path_ != nullptr && can_connect(direct_path_->device(), request.header.device);
    if (accepted) {
      direct_path_->accept(request.peer);
    }
    control_frames_[request.peer].push_back(
        {{accepted ? Header::Kind::Accept : Header::Kind::Decline, 0, request.header.message}});
    return true;
  });
}

bool P2PMatcher::transmit(int peer, const Header& header, ConstBytes body) {
  if (peer == group_info_.rank) {
    dispatch(peer, header, body);
    return true;
  }
  Peer& to = peers_[peer];
  const bool sent = to.map->channel->try_send(to.index, bytes_of(header), body);
  to.frames_sent += sent ? 1 : 0;
  return sent;
}

bool P2PMatcher::send_control_frame(int peer, const ControlFrame& frame) {
  const Header& header = frame.header;
  if (header.kind == Header::Kind::Mismatch) {
    return transmit(peer, header, bytes_in(clip(describe_end(*frame.call), max_body(peer) / 2)));
  }
  Peer& to = peers_[peer];
  const bool is_small = header.kind == Header::Kind::Offer &&
                        header.bytes <= std::min(kMaxInlineBytes, max_body(peer)) &&
                        to.inline_bytes + header.bytes <= kMaxEarlyBytes / peers_.size();
  const std::byte* const body = is_small ? frame.call->payload() : nullptr;
  if (!transmit(peer, header, {body, body != nullptr ? header.bytes : 0})) {
    return false;
  }
  if (body != nullptr) {
    to.inline_bytes += frame.call->envelope.inline_bytes = header.bytes;
  } else if (header.kind == Header::Kind::Done) {
    pending_acks_.push_back({frame.call, to.frames_sent});
  }
  return true;
}

bool P2PMatcher::send_control_frames() {
  bool advanced = false;
  for (auto& [peer, frames] : control_frames_) {
    for (; !frames.empty() && send_control_frame(peer, frames.front()); frames.pop_front()) {
      advanced = true;
    }
  }
  std::erase_if(control_frames_, [](const auto& entry) { return entry.second.empty(); });
  return advanced;
}

bool P2PMatcher::send_data() {
  bool advanced = false;
  for (auto& [message, transfer] : sending_) {
    const Call::Envelope& envelope = transfer.call->envelope;
    const std::byte* const data =
        transfer.offset < transfer.granted ? transfer.call->payload() : nullptr;
    if (data == nullptr) {
      continue;
    }
    const ConstBytes chunk =
        window(ConstBytes(data, transfer.granted), transfer.offset, max_body(envelope.peer));
    if (transmit(envelope.peer, {Header::Kind::Data, 0, message, transfer.offset}, chunk)) {
      transfer.offset += chunk.size();
      transfer.call->made_progress = advanced = true;
    }
  }
  return advanced;
}

void P2PMatcher::collect_launched() {
  std::erase_if(launching_, [&](const Launching& one) {
    Call& call = *one.call;
    if (call.awaits_launch) {
      return false;
    }
    if (call.signature.kind == CallKind::Send || call.envelope.connects) {
      finish(call);
    } else {
      copy_bytes(call.envelope.data.data(), call.envelope.relay);
      queue_control(call, Header::Kind::Done, one.message);
    }
    return true;
  });
}

// A recv finishes only once its Done frame is flushed, so the sender gets it even if this rank
// exits.
void P2PMatcher::collect_acks() {
  std::erase_if(pending_acks_, [&](const PendingAck& ack) {
    const int peer = ack.call->envelope.peer;
    const Peer& to = peers_[peer];
    if (peer != group_info_.rank &&
        to.map->channel->unflushed(to.index) > to.frames_sent - ack.frame) {
      return false;
    }
    finish(*ack.call);
    return true;
  });
}

void P2PMatcher::finish(Call& call) {
  if (call.signature.kind == CallKind::Send) {
    ++peers_[call.envelope.peer].sends_finished;
  }
  finished_.push_back(std::move(pending_.extract(call.number()).mapped()));
}

std::size_t P2PMatcher::max_body(int peer) const {
  return peer == group_info_.rank ? kChunkForSelf
                                  : peers_[peer].map->channel->max_frame() - sizeof(Header);
}

Failure P2PMatcher::mismatch(const Call& send, ConstBytes recv) const {
  const int sender = group_info_.own_global_rank();
  const int receiver = group_info_.ranks[send.envelope.peer];

  return {
      Failure::Kind::Mismatch, sorted_unique({sender, receiver}),
      cat("ranks disagree on a message with tag ", send.envelope.tag, " in group \"",
          group_info_.name, "\"\n  rank ", sender, ": ", describe_end(send), "\n  rank ", receiver,
          ": ", std::string_view(reinterpret_cast<const char*>(recv.data()), recv.size()))};
}

}  // namespace ucc_safe
