// Calls that a delegate has launched and the device has not finished, and the delegate's end.
#pragma once

#include <deque>

#include "backend/device/device_delegate.h"
#include "backend/device/streams.h"
#include "core/group.h"

namespace ucc_safe {

struct Flight {
  CallKind kind = CallKind::Barrier;
  std::uint64_t number = 0;
  Seconds timeout{};
  std::shared_ptr<const Mark> end;
  c10::intrusive_ptr<c10d::Work> work;  // the delegate's, which knows its errors; may be null
  std::atomic<bool> lost{false};
};

// For its group a call is over once it is launched, so that callers can run ahead of the device.
// From then on a thread of this class watches it. If a rank is lost or the call is overdue, that
// thread fails the group and aborts the delegate, which frees the device. It makes no other call
// to the device, since those can block behind a kernel that is stuck. Any thread may call.
class Flights : public std::enable_shared_from_this<Flights> {
 public:
  static std::shared_ptr<Flights> watch(std::shared_ptr<Group> group, c10::Device device,
                                        std::shared_ptr<DeviceDelegate> delegate);
  Flights(std::shared_ptr<Group> group, c10::Device device,
          std::shared_ptr<DeviceDelegate> delegate);

  // These two throw Error once the delegate has been aborted for a failure.
  void check() const;
  void add(std::shared_ptr<Flight> flight);
  bool empty() const;
  // A graph may launch calls at any time from now on.
  void expect_replays() { replays_ = true; }

  // The delegate is of no use: aborts it, and leaves the group alone.
  void give_up() { order(Order::Abort); }
  // Shuts the delegate down, or aborts it if calls are still in flight.
  void close() { order(Order::Close); }
  bool ended() const { return ended_; }

 private:
  enum class Order : std::uint8_t { None, Close, Abort };

  void order(Order order);
  void run();
  std::optional<Failure> find_trouble();
  void look_for_landings();  // on the copier's thread
  void lose_all(const Failure& cause);

  const std::shared_ptr<Group> group_;
  const c10::Device device_;
  const std::shared_ptr<DeviceDelegate> delegate_;
  std::atomic<bool> replays_{false};
  std::atomic<bool> looking_{false};
  std::atomic<bool> ended_{false};
  std::optional<Stopwatch> since_trouble_;  // for the watching thread

  mutable std::mutex mutex_;
  std::condition_variable ordered_;
  Order order_ = Order::None;
  std::deque<std::shared_ptr<Flight>> flights_;
  Stopwatch since_landing_;
  std::string device_error_;
  std::optional<Failure> cause_;
};

}  // namespace ucc_safe
