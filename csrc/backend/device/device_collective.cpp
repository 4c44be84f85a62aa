// A collective on device tensors: moved by UCC, launched on the delegate, or staged through the
// host.
#include "backend/device/device_call.h"
#include "backend/device/host_copy.h"
#include "backend/device/transfer.h"
#include "backend/sparse.h"
#include "backend/staging.h"
#include "core/doorbell.h"

namespace ucc_safe {
namespace {

using Way = Lane::Way;

// For Collectives::compare, which reads nothing but sizes.
Op outline_of(const Step& step) {
  static std::byte nowhere;
  Op op{step.signature, {}, {}, c10::elementSize(step.dtype), step.root, step.reduction};
  if (is_pairwise(step.signature.kind)) {
    for (std::size_t member = 0; member < step.in.counts.size(); ++member) {
      op.in.emplace_back(&nowhere, step.in.counts[member] * op.element_size);
      op.out.emplace_back(&nowhere, step.out.counts[member] * op.element_size);
    }
  }
  return op;
}

// Its task runs on the thread that drives the group, and hands all work on the device to the
// attendants. Only one of them has the call at a time.
class DeviceCollective final : public DeviceCall {
 public:
  DeviceCollective(Steps steps, std::shared_ptr<Lane> lane, bool suits_engines)
      : DeviceCall(std::move(steps), std::move(lane)), suits_engines_(suits_engines) {}

  // Takes a place in the device's order of launches, which is thus the caller's.
  void queue_up() {
    ++lane_->unlaunched;
    lane_->launcher().add_collective(
        [weak = weak_from_this(), lane = lane_] {
          const auto self = std::static_pointer_cast<DeviceCollective>(weak.lock());
          const bool over = !self || self->take_turn();
          lane->unlaunched -= over ? 1 : 0;
          return over;
        },
        lane_.get());
  }

 private:
  enum class Launch : std::uint8_t { Undecided, Cleared, Withdrawn };

  Task run(Collectives& collectives) override {
    if (suits_engines_ && lane_->way() != Way::Host) {
      if (lane_->way() != Way::Ucc && lane_->launcher().has_reservations()) {
        co_await until([&] { return !lane_->launcher().has_reservations(); });
      }
      for (const Step& step : steps()) {
        const Op outline = outline_of(step);
        co_await collectives.compare(outline);
      }
      co_await lane_->elect(collectives, has_turn_);
    }
    const Way way = suits_engines_ ? lane_->way() : Way::Host;
    attended_ = way == Way::Delegate;
    launch_ = way == Way::Delegate ? Launch::Cleared : Launch::Withdrawn;
    Doorbell::own().ring();
    if (way == Way::Delegate) {
      co_await await_attendant();
    } else if (way == Way::Ucc) {
      co_await transfer(collectives);
    } else {
      co_await stage(collectives);
    }
  }

  bool take_turn() {
    if (done() || launch_ == Launch::Withdrawn) {
      return true;
    }
    if (!has_turn_.exchange(true) && lane_->way() == Way::Open) {
      Doorbell::own().ring();
    }
    return launch_ == Launch::Cleared && attempt(&DeviceCollective::launch);
  }

  bool launch() {
    lane_->flights().check();
    start_on(lane_->collective_stream());
    DeviceDelegate::WorkPtr work;
    for (const Step& step : steps()) {
      work = lane_->delegate().launch(step);
    }
    flight_ = take_off(std::move(work));
    lane_->count_launch();
    return true;
  }

  // UCC can report success with wrong data when a rank has failed, and that rank never confirms.
  Task transfer(Collectives& collectives) {
    co_await on_copier(&DeviceCollective::move_data);
    Task polling = on_copier(&DeviceCollective::poll_until_confirmed);
    const Op barrier;
    co_await collectives.run(barrier);
    confirmed_ = true;
    co_await std::move(polling);
    lane_->count_transfer();
  }

  bool move_data() try {
    if (!transfer_) {
      start_on(lane_->collective_stream());
      transfer_.emplace(lane_->mover(), lane_->group().party(), steps());
    }
    if (!transfer_->advance()) {
      progress_ = transfer_->progress();
      if (transfer_->exchanging()) {
        lane_->copier().stay_awake();  // UCC may move data only while it is polled
      }
      return false;
    }
    transfer_.reset();
    end_ = std::make_shared<Mark>(lane_->collective_stream());
    return true;
  } catch (const EngineError& error) {
    throw std::runtime_error(cat("ucc on ", lane_->device(), ": ", error.what()));
  }

  // Peers may still need this rank's last answers.
  bool poll_until_confirmed() {
    lane_->mover()->poll_quietly();
    return confirmed_;
  }

  // Inputs are read only now, behind the earlier calls that write them.
  Task stage(Collectives& collectives) {
    const Party& party = lane_->group().party();
    co_await on_copier(&DeviceCollective::reach_start);
    for (const Step& step : steps()) {
      step_ = &step;
      co_await on_copier(&DeviceCollective::download);
      if (step.signature.kind == CallKind::SparseAllReduce) {
        co_await sparse_all_reduce(collectives, *host_, party.rank, party.size());
      } else {
        const Staging staging(*host_, party.rank);
        co_await collectives.run(staging.op());
      }
      co_await on_copier(&DeviceCollective::upload);
    }
  }

  // A sparse tensor's copies block, so they must find the stream idle.
  bool reach_start() {
    if (!end_) {
      start_on(lane_->collective_stream());
      end_ = std::make_shared<Mark>(lane_->collective_stream());
    }
    return signature.kind != CallKind::SparseAllReduce || end_->passed();
  }

  bool download() {
    if (!host_) {
      host_ = std::make_unique<Step>(make_twin(*step_));
      copy_to_host(*step_, *host_);
      end_ = std::make_shared<Mark>(lane_->collective_stream());
    }
    return end_->passed();
  }

  bool upload() {
    copy_from_host(*host_, *step_);
    host_.reset();  // torch keeps pinned memory until its copies are over
    end_ = std::make_shared<Mark>(lane_->collective_stream());
    return true;
  }

  using Action = bool (DeviceCollective::*)();  // polled until it returns true

  Task on_copier(Action action) {
    attended_ = true;
    lane_->copier().post([this, self = shared_from_this(), action] { return attempt(action); });
    return await_attendant();
  }

  bool attempt(Action action) {
    try {
      const c10::StreamGuard guard(lane_->collective_stream());
      if (!done() && !(this->*action)()) {
        return false;
      }
    } catch (const std::exception&) {
      thrown_ = std::current_exception();
    }
    attended_ = false;
    Doorbell::own().ring();
    return true;
  }

  Task await_attendant() {
    // Waking for each bit of progress tells the group that this call has not stalled.
    do {
      const std::uint64_t seen = progress_;
      co_await until([&] { return !attended_ || progress_ != seen; });
    } while (attended_);
    if (thrown_) {
      Stopwatch waited;
      co_await until([&] { return waited.elapsed() > kDiagnosisTime; });
      std::rethrow_exception(thrown_);
    }
  }

  const Mark& end() override { return flight_ ? end_of_flight() : *end_; }

  const bool suits_engines_;
  std::atomic<Launch> launch_{Launch::Undecided};
  std::atomic<bool> has_turn_{false};
  std::atomic<bool> confirmed_{false};
  std::atomic<std::uint64_t> progress_{0};  // of the transfer

  std::atomic<bool> attended_{false};  // while true, the members below are an attendant's
  std::exception_ptr thrown_;
  const Step* step_ = nullptr;
  std::unique_ptr<Step> host_;
  std::shared_ptr<const Mark> end_;
  std::optional<Transfer> transfer_;
};

}  // namespace

TensorCallPtr make_device_collective(Steps steps, std::shared_ptr<Lane> lane) {
  const bool suits_engines = std::ranges::all_of(steps, FlatCall::can_express);
  const Way way = suits_engines ? lane->way() : Way::Host;
  if (const CallKind kind = steps.front().signature.kind;
      way == Way::Host && kind != CallKind::Barrier) {
    check_may_stage(*lane, kind, "this call");
  }
  auto call = std::make_shared<DeviceCollective>(std::move(steps), std::move(lane), suits_engines);
  if (way == Way::Open || way == Way::Delegate) {
    call->queue_up();
  }
  return call;
}

}  // namespace ucc_safe
