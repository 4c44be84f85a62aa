// What a group has for the one device on which this rank uses it.
#pragma once

#include "backend/device/attendant.h"
#include "backend/device/flights.h"

namespace ucc_safe {

// Tensors go to the delegate if all members have voted for it, and otherwise through host memory
// and the group's CPU engine. Any thread may call, unless a method says otherwise.
class Lane {
 public:
  // Involves no other rank. Call it without the GIL. The store is null once the group is closed.
  static std::shared_ptr<Lane> open(std::shared_ptr<Group> group, c10::Device device,
                                    const c10::intrusive_ptr<c10d::Store>& store);
  // At exit.
  static void close_all(const Watch& watch);
  Lane(std::shared_ptr<Group> group, c10::Device device,
       const c10::intrusive_ptr<c10d::Store>& store);

  Group& group() const { return *group_; }
  c10::Device device() const { return device_; }
  c10::Stream collective_stream() const { return collective_stream_; }
  c10::Stream message_stream() const { return message_stream_; }
  Attendant& copier() const { return copier_; }
  Attendant& launcher() const { return launcher_; }

  bool may_stage() const { return may_stage_; }
  bool may_delegate() const { return verdict_ != Verdict::Declined; }
  bool delegates() const { return verdict_ == Verdict::Elected; }
  // These two exist if delegates().
  DeviceDelegate& delegate() const { return *delegate_; }
  Flights& flights() const { return *flights_; }
  void count_launch() { ++launches_; }

  // For the thread that drives the group, in a collective. Settles the route, if that is still to
  // do. `has_turn` turns true when this group may launch on the device.
  Task elect(Collectives& collectives, const std::atomic<bool>& has_turn);

  // Collectives that have been made and are neither launched nor over.
  std::atomic<int> unlaunched{0};

  // Lets launched calls finish, and ends the delegate. It comes before the group's own close,
  // after which nobody would notice a lost rank.
  void close(const Watch& watch);

  // The engines for this device, in order of use, and what to add to the group's status.
  std::vector<std::string> describe(Group::Status& status) const;

 private:
  enum class Verdict : std::uint8_t { Open, Elected, Declined };
  struct Ballot;

  Task vote(Collectives& collectives, const Ballot& own, std::vector<Ballot>& all);
  Task try_delegate(Ballot& outcome);
  bool decline_if_any(const std::vector<Ballot>& all);

  const std::shared_ptr<Group> group_;
  const c10::Device device_;
  const c10::Stream collective_stream_;
  const c10::Stream message_stream_;
  Attendant& copier_;
  Attendant& launcher_;
  bool may_stage_ = true;

  // Set by the constructor.
  std::string delegate_name_;
  std::string unavailable_;     // why this rank has no delegate
  std::uint64_t identity_ = 0;  // of the physical device
  std::shared_ptr<DeviceDelegate> delegate_;
  std::shared_ptr<Flights> flights_;

  std::string declined_;  // written before the verdict
  std::atomic<Verdict> verdict_{Verdict::Declined};
  std::atomic<std::uint64_t> launches_{0};
  std::atomic<bool> closed_{false};
};

}  // namespace ucc_safe
