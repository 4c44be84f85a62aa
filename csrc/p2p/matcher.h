// Send and recv: matching, sizes and flow control, once for all engines.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "bootstrap/store_client.h"
#include "engines/topology.h"
#include "p2p/direct_path.h"

namespace ucc_safe {

// A sender offers its message, and a small one travels with the offer. A receiver that has matched
// it grants room for the rest, a window at a time, and at last says that it is done. Only then does
// the send finish, so a send that returned has been delivered. For one thread at a time.
//
// The data takes the DirectPath instead if both ends would like that, or either has launched there.
class P2PMatcher {
 public:
  P2PMatcher(const GroupInfo& group_info, const Topology& topology);

  // These two throw Error on a mismatch.
  void post(CallPtr owned);
  // Returns whether anything happened. A rank without a DirectPath may yet get one, so it declines
  // to connect only if it has a message for the receiver, or is `stalled`.
  bool poll(bool stalled);
  std::vector<CallPtr> take_finished();

  void set_direct_path(DirectPath* path) { direct_path_ = path; }

  bool empty() const { return pending_.empty(); }
  const std::map<std::uint64_t, CallPtr>& pending() const { return pending_; }
  bool is_on_same_node(int peer) const { return peers_[peer].line == &intra_node_; }

 private:
  struct Header {
    enum class Kind : std::uint32_t {
      Offer,
      LaunchedOffer,
      Grant,
      Data,
      Direct,  // in place of a grant
      Done,
      Connect,
      Accept,
      Decline
    };

    Kind kind = Kind::Offer;
    std::int32_t tag = 0;
    std::uint64_t message = 0;  // its number on the rank that offered it, or asked to connect
    std::uint64_t bytes = 0;    // Offer: in all; Grant: allowed so far; Data: before this frame
    std::uint64_t count = 0;
    DtypeName dtype{};
    std::uint64_t device = 0;
  };

  // One engine's channel, whose peers may be numbered differently.
  struct ChannelMap final : Channel::Receiver {
    void on_frame(int peer, ConstBytes frame) override { owner->receive(members.at(peer), frame); }

    P2PMatcher* owner = nullptr;
    Channel* channel = nullptr;
    std::vector<int> members;
  };

  struct Peer {
    ChannelMap* line = nullptr;
    int place = 0;  // on that line
    std::uint64_t frames_sent = 0;
  };

  struct Note {
    Header header;
    Call* call = nullptr;
  };

  struct Transfer {
    Call* call = nullptr;
    std::size_t moved = 0;
    std::size_t granted = 0;
  };

  struct Unexpected {
    int peer = 0;
    Header header;
    std::vector<std::byte> body;
  };

  struct Held {
    Call* call = nullptr;
    std::uint64_t message = 0;
  };

  struct Receipt {
    Call* call = nullptr;
    std::uint64_t frame = 0;  // its peer's frames_sent, once the Done was sent
  };

  void announce(Call& call, Header::Kind kind);
  void receive(int peer, ConstBytes frame);
  void match(Call& recv, int peer, const Header& offer, ConstBytes body);
  void absorb(int peer, const Header& header, ConstBytes body);
  void hear_sender(int peer, const Header& header, ConstBytes body);
  void hear_receiver(int peer, const Header& header);
  void hear_answer(int peer, const Header& header);
  Call& addressee(int peer, const Header& header, CallKind kind);
  void note(Call& call, Header::Kind kind, std::uint64_t message, std::uint64_t bytes = 0);
  void go_direct(Call& call);
  void answer_requests(bool stalled);
  bool transmit(int peer, const Header& header, ConstBytes body);
  bool send_notes();
  bool send_data();
  void collect_launched();
  void collect_receipts();
  void finish(Call& call);
  std::size_t max_body(int peer) const;
  Failure mismatch(const Call& recv, int peer, const Header& offer) const;

  const GroupInfo& group_info_;
  ChannelMap inter_node_;
  ChannelMap intra_node_;
  std::vector<Peer> peers_;
  std::map<std::uint64_t, CallPtr> pending_;  // by number; owns the calls named below
  std::map<int, std::deque<Note>> notes_;     // to be sent, by peer
  std::list<Call*> unmatched_;
  std::list<Unexpected> unexpected_;
  std::map<std::uint64_t, Transfer> sending_;
  std::map<std::pair<int, std::uint64_t>, Transfer> receiving_;
  DirectPath* direct_path_ = nullptr;
  std::list<Unexpected> requests_;  // to connect
  std::list<Held> held_;
  std::list<Receipt> receipts_;
  std::vector<CallPtr> finished_;
};

}  // namespace ucc_safe
