// What a group has for the one device on which this rank uses it.
#pragma once

#include "backend/device/election.h"
#include "backend/device/flights.h"
#include "backend/device/launcher.h"

namespace ucc_safe {

// Collectives go to the first engine that all members have voted for, UCC or the delegate, and
// otherwise through host memory and the group's CPU engine. Any thread may call, unless a method
// says otherwise.
class Lane {
 public:
  enum class Way : std::uint8_t { Open, Ucc, Delegate, Host };
  using StorePtr = c10::intrusive_ptr<c10d::Store>;

  // Involves no other rank. Call it without the GIL. The store is null once the group is closed.
  static std::shared_ptr<Lane> open(std::shared_ptr<Group> group, c10::Device device,
                                    const StorePtr& store);
  // At exit.
  static void close_all(const Watch& watch);
  Lane(std::shared_ptr<Group> group, c10::Device device, const StorePtr& store);

  Group& group() const { return *group_; }
  c10::Device device() const { return device_; }
  c10::Stream collective_stream() const { return collective_stream_; }
  c10::Stream message_stream() const { return message_stream_; }
  Attendant& copier() const { return copier_; }
  Launcher& launcher() const { return launcher_; }

  Way way() const { return way_; }
  bool may_stage() const { return may_stage_; }
  // It exists if the way is Ucc. For the copier's thread.
  const std::shared_ptr<Mover>& mover() const { return mover_; }
  void count_transfer() { ++transfers_; }

  // Behind UCC, the delegate still takes messages and captured calls.
  bool has_delegate() const { return has_delegate_; }
  // Without fingerprints, a rank may launch a collective that its peer has not made yet.
  bool delegates_messages() const { return has_delegate_ && checks_; }
  // These two exist if has_delegate().
  DeviceDelegate& delegate() const { return *delegate_; }
  Flights& flights() const { return *flights_; }
  void count_launch() { ++launches_; }

  // For the thread that drives the group, in a collective. Settles the way, if that is still to
  // do. `has_turn` turns true when this group may launch on the device.
  Task elect(Collectives& collectives, const std::atomic<bool>& has_turn);

  // Calls that have been made, and may yet be handed to the delegate.
  std::atomic<int> unlaunched{0};

  // Lets launched calls finish, and ends the delegate. It comes before the group's own close,
  // after which nobody would notice a lost rank.
  void close(const Watch& watch);

  // The engines for this device, in order of use, and what to add to the group's status.
  std::vector<std::string> describe(Group::Status& status) const;

 private:
  struct Nominee {
    std::string name;
    std::optional<Election::Refusal> refusal;
  };

  void nominate(const Job& job);
  void make_delegate(const std::string& name, const Job& job);
  Task try_ucc(Election& election);
  Task try_delegate(Election& election, const std::atomic<bool>& has_turn);
  void settle(Way way);

  const std::shared_ptr<Group> group_;
  const c10::Device device_;
  const c10::Stream collective_stream_;
  const c10::Stream message_stream_;
  Attendant& copier_;
  Launcher& launcher_;

  // Set by the constructor.
  bool may_stage_ = true;
  bool checks_ = true;
  bool nobody_has_ucc_ = false;
  std::string no_delegate_;     // why this rank could not make it
  std::uint64_t identity_ = 0;  // of the physical device
  std::shared_ptr<DeviceDelegate> delegate_;
  std::shared_ptr<Flights> flights_;

  // The election's, until the way is settled.
  std::shared_ptr<Store> store_;
  std::vector<Nominee> nominees_;
  std::shared_ptr<Mover> mover_;

  std::atomic<Way> way_{Way::Host};
  std::atomic<bool> has_delegate_{false};
  std::atomic<std::uint64_t> transfers_{0};
  std::atomic<std::uint64_t> launches_{0};
  std::atomic<bool> closed_{false};
};

}  // namespace ucc_safe
