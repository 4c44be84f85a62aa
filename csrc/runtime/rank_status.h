// What a rank tells others about its calls and its waits. Ranks here are job ranks.
#pragma once

#include <map>

#include "common/call.h"
#include "membership/membership_view.h"

namespace ucc_safe {

// A call, or the creation of a group, that a rank is waiting for.
struct Wait {
  enum class Kind : std::uint8_t { Collective, Send, Recv, Creation, Last = Creation };

  Kind kind = Kind::Collective;
  GroupId group = 0;
  int size = 0;              // of the group
  std::uint64_t number = 0;  // of the call
  int peer = Call::kAnyPeer;
  int tag = 0;
  std::vector<int> members;  // if empty, the ranks that report the group
  std::string name;          // of the group
  std::string call;          // `recv (message 1) of group "tp"`
  std::string place;         // " at train.py:88 in step, on thread MainThread"
  double seconds = 0;
  std::uint64_t id = 0;  // of the BlockedThread, or 0 if none is blocked in it
  bool is_on_main_thread = false;
  bool is_on_device = false;  // the device has started it
  // False for a wait that the program seems to live with, such as a listening thread's recv.
  bool holds_up_rank = false;

  bool is_message() const { return kind == Kind::Send || kind == Kind::Recv; }
  std::uint64_t call_id() const { return mix(mix(group, static_cast<int>(kind)), number); }
  void fields(auto& io) {
    io(kind, group, size, number, peer, tag, members, name, call, place, seconds, id,
       is_on_main_thread, is_on_device, holds_up_rank);
  }
};

struct GroupStatus {
  struct Message {
    bool is_send = false;
    bool is_matched = false;  // known only of a recv
    std::uint64_t number = 0;
    int peer = Call::kAnyPeer;
    int tag = 0;

    bool operator==(const Message&) const = default;
    void fields(auto& io) { io(is_send, is_matched, number, peer, tag); }
  };

  struct Traffic {
    int peer = 0;
    std::uint64_t recvs_matched = 0;
    std::uint64_t sends_finished = 0;

    bool operator==(const Traffic&) const = default;
    void fields(auto& io) { io(peer, recvs_matched, sends_finished); }
  };

  GroupId id = 0;
  std::uint64_t name_digest = 0;
  std::uint64_t calls = 0;            // collectives that the rank has made
  std::uint64_t calls_on_device = 0;  // those of them that its device is not still to start
  std::vector<Message> messages;      // the unfinished ones
  bool lists_all_messages = true;
  std::vector<Traffic> traffic;

  bool operator==(const GroupStatus&) const = default;
  void fields(auto& io) {
    io(id, name_digest, calls, calls_on_device, messages, lists_all_messages, traffic);
  }
};

// What a rank passed to the new_group() call to which torch gave this name.
struct Naming {
  std::string name;
  std::string members;
  bool has_failed = false;

  void fields(auto& io) { io(name, members, has_failed); }
};

struct RankStatus {
  enum class Presence : std::uint8_t { Silent, Answered, Gone };

  std::vector<GroupStatus> groups;
  std::vector<Wait> waits;
  std::uint64_t calls = 0;  // finished, in all groups
  std::uint64_t bytes = 0;
  double calls_per_second = 0;
  double bytes_per_second = 0;
  std::string last_call;
  std::string refusal;  // why a later call was refused, if one was

  // These only on request.
  std::string stack;
  std::vector<Naming> namings;
  bool is_blocked = false;  // it can make no call before one of its waits ends
  std::string why_not_blocked;

  // The rank that asks fills these in.
  Presence presence = Presence::Silent;
  int global_rank = 0;
  std::string name;  // "rank 2 (node7, pid 4411)"

  const GroupStatus* find(GroupId id) const {
    const auto found = std::ranges::find(groups, id, &GroupStatus::id);
    return found == groups.end() ? nullptr : &*found;
  }
  void fields(auto& io) {
    io(groups, waits, calls, bytes, calls_per_second, bytes_per_second, last_call, refusal, stack,
       namings, is_blocked, why_not_blocked);
  }
};

using Statuses = std::map<int, RankStatus>;

}  // namespace ucc_safe
