// Send and recv: matching, sizes and flow control, once for all engines.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "bootstrap/meeting.h"
#include "core/call.h"
#include "core/route.h"

namespace ucc_safe {

// A sender offers its message, and a small one travels with the offer. A receiver that has matched
// it grants room for the rest, a window at a time, and at last says that it is done. Only then does
// the send finish, so a send that returned has been delivered. For one thread at a time.
//
// If both ends have a bypass, the receiver proposes that in place of a grant, and the sender
// accepts or refuses at once.
class Mailbox {
 public:
  Mailbox(const Party& party, const Route& route);

  // These two throw Error on a mismatch.
  void post(CallPtr owned);
  bool poll();  // returns whether anything happened
  std::vector<CallPtr> take_finished();

  bool empty() const { return pending_.empty(); }
  const std::map<std::uint64_t, CallPtr>& pending() const { return pending_; }
  bool is_near(int peer) const { return peers_[peer].line == &near_; }

 private:
  struct Header {
    enum class Kind : std::uint32_t {
      Offer,
      OfferWithBypass,
      Propose,
      Accept,
      Refuse,
      Grant,
      Data,
      Done
    };

    Kind kind = Kind::Offer;
    std::int32_t tag = 0;
    std::uint64_t message = 0;  // the sender's number for it
    // Offer: in all; Grant: allowed so far; Data: before this frame; Propose, Accept: a stamp
    std::uint64_t bytes = 0;
    std::uint64_t count = 0;
    DtypeName dtype;
  };

  // One engine's channel, whose peers may be numbered differently.
  struct Line final : Channel::Receiver {
    void on_frame(int peer, ConstBytes frame) override { owner->receive(members.at(peer), frame); }

    Mailbox* owner = nullptr;
    Channel* channel = nullptr;
    std::vector<int> members;
  };

  struct Peer {
    Line* line = nullptr;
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

  struct Bypassing {
    Call* call = nullptr;
    std::uint64_t message = 0;
  };

  struct Receipt {
    Call* call = nullptr;
    std::uint64_t frame = 0;  // its peer's frames_sent, once the Done was sent
  };

  void offer(Call& send);
  void receive(int peer, ConstBytes frame);
  void match(Call& recv, int peer, const Header& offer, ConstBytes body);
  void absorb(int peer, const Header& header, ConstBytes body);
  void hear_sender(int peer, const Header& header, ConstBytes body);
  void hear_receiver(int peer, const Header& header);
  void note(Call& call, Header::Kind kind, std::uint64_t message, std::uint64_t bytes = 0);
  static void decide_bypass(Call& call, bool taken);
  bool transmit(int peer, const Header& header, ConstBytes body);
  bool send_notes();
  bool send_data();
  void collect_bypassed();
  void collect_receipts();
  void finish(Call& call);
  std::size_t max_body(int peer) const;
  Failure mismatch(const Call& recv, int peer, const Header& offer) const;

  const Party& party_;
  Line wide_;
  Line near_;
  std::vector<Peer> peers_;
  std::map<std::uint64_t, CallPtr> pending_;  // by number; owns the calls named below
  std::map<int, std::deque<Note>> notes_;     // to be sent, by peer
  std::deque<Call*> held_;                    // sends, from the first one that is held
  std::list<Call*> unmatched_;
  std::list<Unexpected> unexpected_;
  std::map<std::uint64_t, Transfer> sending_;
  std::map<std::pair<int, std::uint64_t>, Transfer> receiving_;
  std::list<Bypassing> bypassing_;  // until they are no longer held
  std::list<Receipt> receipts_;
  std::vector<CallPtr> finished_;
};

}  // namespace ucc_safe
