// Send and recv: matching, sizes and flow control, once for all engines.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "bootstrap/store_client.h"
#include "engines/topology.h"
#include "p2p/direct_path.h"

namespace ucc_safe {

// The sender sends an Offer, with the data inline if it is small. After the match, the receiver
// sends a Grant for each window of data, and finally Done. The send finishes only then, so a
// finished send has been delivered. Used by one thread at a time.
//
// The data takes the DirectPath instead if both ends can use it, or either has already launched.
class P2PMatcher {
 public:
  P2PMatcher(const GroupInfo& group_info, const Topology& topology);

  void post(CallPtr owned);
  // Returns whether it made progress, and throws Error on a mismatch. A rank without a DirectPath
  // may get one later, so it declines a request to connect only if it has a message for that
  // receiver, or is `stalled`.
  bool poll(bool stalled);
  std::vector<CallPtr> take_finished();

  void set_direct_path(DirectPath* path) { direct_path_ = path; }

  bool empty() const { return pending_.empty(); }
  const std::map<std::uint64_t, CallPtr>& pending() const { return pending_; }
  std::uint64_t recvs_matched(int peer) const { return peers_[peer].recvs_matched; }
  std::uint64_t sends_finished(int peer) const { return peers_[peer].sends_finished; }
  bool is_on_same_node(int peer) const { return peers_[peer].map == &intra_node_; }

 private:
  struct Header {
    enum class Kind : std::uint32_t {
      Offer,
      LaunchedOffer,
      Grant,
      Data,
      Direct,  // instead of Grant: use the DirectPath
      Done,
      Connect,
      Accept,
      Decline,
      Mismatch,  // the body describes the recv, and the sender raises the error
    };

    Kind kind = Kind::Offer;
    std::int32_t tag = 0;
    std::uint64_t message = 0;  // the call's number on the rank that sent Offer or Connect
    std::uint64_t bytes = 0;    // Offer: total size; Grant: bytes allowed so far; Data: offset
    DtypeName dtype{};
    Shape shape{};
    std::uint64_t device = 0;
  };

  // One engine's channel, with the group rank of each of its peers.
  struct ChannelMap final : Channel::Receiver {
    void on_frame(int peer, ConstBytes frame) override { owner->receive(ranks.at(peer), frame); }

    P2PMatcher* owner = nullptr;
    Channel* channel = nullptr;
    std::vector<int> ranks;
  };

  struct Peer {
    ChannelMap* map = nullptr;
    int index = 0;  // the peer's index in that map
    std::uint64_t frames_sent = 0;
    std::size_t inline_bytes = 0;  // sent with offers that the peer may not have matched yet
    std::uint64_t recvs_matched = 0;
    std::uint64_t sends_finished = 0;
  };

  struct ControlFrame {
    Header header;
    Call* call = nullptr;
  };

  struct Transfer {
    Call* call = nullptr;
    std::size_t offset = 0;
    std::size_t granted = 0;
  };

  struct Unexpected {
    int peer = 0;
    Header header;
    std::vector<std::byte> body;
  };

  // Tag, peer, and the order of posting or arrival.
  using MatchKey = std::tuple<int, int, std::uint64_t>;

  struct Launching {
    Call* call = nullptr;
    std::uint64_t message = 0;
  };

  struct PendingAck {
    Call* call = nullptr;
    std::uint64_t frame = 0;  // the peer's frames_sent just after Done was sent
  };

  void queue_request(Call& call, Header::Kind kind);
  void receive(int peer, ConstBytes frame);
  void match(Call& recv, int peer, const Header& offer, ConstBytes body);
  void dispatch(int peer, const Header& header, ConstBytes body);
  void on_data(int peer, const Header& header, ConstBytes body);
  void on_receiver_frame(int peer, const Header& header);
  void on_connect_reply(int peer, const Header& header);
  Call& find_call(int peer, const Header& header, CallKind kind);
  void queue_control(Call& call, Header::Kind kind, std::uint64_t message, std::uint64_t bytes = 0);
  void go_direct(Call& call);
  void answer_requests(bool stalled);
  bool transmit(int peer, const Header& header, ConstBytes body);
  bool send_control_frame(int peer, const ControlFrame& frame);
  bool send_control_frames();
  bool send_data();
  void collect_launched();
  void collect_acks();
  void finish(Call& call);
  std::size_t max_body(int peer) const;
  Failure mismatch(const Call& send, ConstBytes recv) const;

  const GroupInfo& group_info_;
  ChannelMap inter_node_;
  ChannelMap intra_node_;
  std::vector<Peer> peers_;
  std::map<std::uint64_t, CallPtr> pending_;                // by number; owns the calls used below
  std::map<int, std::deque<ControlFrame>> control_frames_;  // to be sent, by peer
  std::map<MatchKey, Call*> unmatched_;
  std::map<MatchKey, Unexpected> unexpected_;
  std::uint64_t arrivals_ = 0;
  std::map<std::uint64_t, Transfer> sending_;
  std::map<std::pair<int, std::uint64_t>, Transfer> receiving_;
  DirectPath* direct_path_ = nullptr;
  std::list<Unexpected> requests_;  // requests to connect
  std::list<Launching> launching_;
  std::list<PendingAck> pending_acks_;
  std::vector<CallPtr> finished_;
};

}  // namespace ucc_safe
