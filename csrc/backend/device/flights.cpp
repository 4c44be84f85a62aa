#include "backend/device/flights.h"

#include <future>

#include "backend/device/attendant.h"
#include "base/log.h"

namespace ucc_safe {
namespace {

constexpr auto kInterval = 20ms;
// A rank may be gone with its part done, and a lost rank often shows first as an error of the
// delegate.
constexpr Seconds kGrace = 500ms;
// After a mismatch, all ranks have launched the earlier calls, so those should finish.
constexpr Seconds kGraceAfterMismatch = 5s;

std::string name_flight(const Flight& flight, const Party& party) {
  return name_call(flight.kind, flight.number, party);
}

}  // namespace

std::shared_ptr<Flights> Flights::watch(std::shared_ptr<Group> group, c10::Device device,
                                        std::shared_ptr<DeviceDelegate> delegate) {
  auto flights = std::make_shared<Flights>(std::move(group), device, std::move(delegate));
  start_thread("ucc_safe:flight", [flights] { flights->run(); }).detach();
  return flights;
}

Flights::Flights(std::shared_ptr<Group> group, c10::Device device,
                 std::shared_ptr<DeviceDelegate> delegate)
    : group_(std::move(group)), device_(device), delegate_(std::move(delegate)) {}

void Flights::check() const {
  const std::scoped_lock lock(mutex_);
  if (cause_) {
    throw Error(*cause_);
  }
}

void Flights::add(std::shared_ptr<Flight> flight) {
  const std::scoped_lock lock(mutex_);
  if (cause_) {
    throw Error(*cause_);
  }
  if (flights_.empty()) {
    since_landing_ = {};
  }
  flights_.push_back(std::move(flight));
}

bool Flights::empty() const {
  const std::scoped_lock lock(mutex_);
  return flights_.empty();
}

void Flights::order(Order order) {
  const std::scoped_lock lock(mutex_);
  order_ = std::max(order_, order);
  ordered_.notify_one();
}

void Flights::run() {
  bool healthy = false;
  while (true) {
    std::unique_lock lock(mutex_);
    if (ordered_.wait_for(lock, kInterval, [&] { return order_ != Order::None; })) {
      healthy = order_ == Order::Close && flights_.empty() && !since_trouble_;
      break;
    }
    lock.unlock();
    if (const auto cause = find_trouble()) {
      lose_all(*cause);
      break;
    }
    if (!empty() && !looking_.exchange(true)) {
      Attendant::copier(device_).post([self = shared_from_this()] {
        self->look_for_landings();
        self->looking_ = false;
        return true;
      });
    }
  }
  if (!healthy && !empty()) {
    const int self = group_->party().own_global_rank();
    lose_all({Failure::Kind::Aborted, {self}, cat("rank ", self, " destroyed the group")});
  }
  try {
    dedicate_thread_to(device_);
    healthy ? delegate_->shut_down() : delegate_->abort();
  } catch (const std::exception& error) {
    log(Level::Warning, cat("cannot stop ", delegate_->name(), ": ", first_line(error)));
  }
  ended_ = true;
}

std::optional<Failure> Flights::find_trouble() {
  std::optional<Failure> trouble = group_->status().failure;
  const Party& party = group_->party();
  const std::scoped_lock lock(mutex_);
  if (!trouble && !device_error_.empty()) {
    trouble = {
        Failure::Kind::Other,
        {party.own_global_rank()},
        cat(delegate_->name(), " failed on rank ", party.own_global_rank(), ": ", device_error_)};
  }
  if (!trouble && !flights_.empty() && since_landing_.elapsed() >= flights_.front()->timeout) {
    return Failure{Failure::Kind::Timeout, party.ranks,
                   cat(name_flight(*flights_.front(), party), " reached its timeout after ",
                       flights_.front()->timeout.count(), " s: it was launched on ", device_,
                       ", but the device of at least one of ", name_ranks(party.ranks),
                       " has not done its part")};
  }
  if (!trouble) {
    return std::nullopt;
  }
  if (!since_trouble_) {
    since_trouble_.emplace();
  }
  const Seconds grace = trouble->kind == Failure::Kind::Mismatch ? kGraceAfterMismatch : kGrace;
  return (flights_.empty() && !replays_) || since_trouble_->elapsed() >= grace ? trouble
                                                                               : std::nullopt;
}

void Flights::look_for_landings() try {
  for (std::unique_lock lock(mutex_); !flights_.empty();) {
    std::shared_ptr<Flight> flight = flights_.front();
    lock.unlock();
    if (flight->work && flight->work->isCompleted() && flight->work->exception()) {
      std::rethrow_exception(flight->work->exception());
    }
    if (!flight->end->passed()) {
      return;
    }
    lock.lock();
    if (!flights_.empty()) {
      flights_.pop_front();
      since_landing_ = {};
    }
    lock.unlock();
    flight.reset();  // destroying an event is a call to the device
    lock.lock();
  }
} catch (const std::exception& error) {
  const std::scoped_lock lock(mutex_);
  device_error_ = first_line(error);
}

// All this comes before the abort, after which the calls would seem to have finished.
void Flights::lose_all(const Failure& cause) {
  std::unique_lock lock(mutex_);
  cause_ = cause;
  const auto lost = std::make_shared<decltype(flights_)>(std::exchange(flights_, {}));
  for (const auto& flight : *lost) {
    flight->lost = true;
  }
  lock.unlock();
  if (lost->empty() && !replays_) {
    return;
  }
  leak(lost);  // destroying an event is a call to the device
  const Party& party = group_->party();
  log(Level::Warning,
      cat(lost->empty() ? cat("every captured call of group \"", party.name, "\"")
                        : name_flight(*lost->front(), party),
          " is aborted on ", device_,
          ", so its results and all that follows from them are undefined: ", cause.message));
  // Letting go of the failed calls may need the GIL, which a stuck caller can hold.
  const auto errand =
      std::make_shared<std::packaged_task<void()>>([group = group_, cause] { group->fail(cause); });
  const std::future<void> failed = errand->get_future();
  start_thread("ucc_safe:errand", [errand] { (*errand)(); }).detach();
  failed.wait_for(1s);
}

}  // namespace ucc_safe
