#include "device/device_collective.h"

#include <ATen/ATen.h>

#include "device/device_work.h"
#include "device/host_calls.h"
#include "device/host_copy.h"
#include "device/transfer.h"
#include "tensors/staging.h"
#include "tensors/validation.h"

namespace ucc_safe {
namespace {

using Path = EngineSelection::Path;

// Calls with the same key use the same NCCL algorithm, and so the same connections.
std::uint64_t algorithm_key(const TensorOps& ops) {
  std::uint64_t count = 0;
  for (const TensorOp& tensor_op : ops) {
    count += tensor_op.signature.count;
  }
  const TensorOp& first = ops.front();
  return mix(mix(mix(mix(0, static_cast<int>(first.signature.kind)), static_cast<int>(first.dtype)),
                 static_cast<int>(first.signature.op)),
             std::bit_width(count));
}

bool is_sparse(const TensorOp& tensor_op) {
  return tensor_op.signature.kind == CallKind::SparseAllReduce;
}

// Launches one collective on the calling thread. It holds the group's launch mutex while it exists.
class Launch {
 public:
  Launch(const ContextPtr& context, const Request& request)
      : context_(context),
        group_(context->group()),
        engines_(context->engines()),
        state_(context->launch_state()),
        request_(request),
        stream_(current_stream(context->device())),
        is_captured_(is_capturing(stream_)) {
    TORCH_CHECK(state_.owner != std::this_thread::get_id(),
                "a signal handler cannot make a collective on a GPU while another is starting");
    if (!state_.mutex.try_lock()) {
      context->wait_until([&] { return state_.mutex.try_lock(); });
    }
    state_.owner = std::this_thread::get_id();
  }
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch() {
    state_.owner = std::thread::id();
    state_.mutex.unlock();
  }

  PendingWorkPtr run(TensorOps ops) {
    ops_ = std::move(ops);
    if (context_->group_info().size() == 1 && std::ranges::none_of(ops_, is_sparse)) {
      return copy_to_self();
    }
    const bool is_supported = std::ranges::all_of(ops_, FlatCall::can_express);
    if (is_captured_) {
      return capture(is_supported);
    }
    if (!is_supported) {
      return through_host();
    }
    const std::shared_ptr<CheckCall> check = decide(ops_);
    switch (engines_.path()) {
      case Path::Vendor: return through_vendor(check);
      case Path::Ucc: return through_ucc();
      default: return through_host();
    }
  }

  // Chooses the engines. Returns the check that this took, or null if they were already chosen.
  std::shared_ptr<CheckCall> decide(const TensorOps& ops) {
    if (engines_.path() != Path::Undecided) {
      return nullptr;
    }
    auto check = std::make_shared<CheckCall>(ops, request_.timeout);
    check->selects_engines_for = context_.get();
    context_->run(check);
    return check;
  }

  TensorCallPtr make_barrier() {
    UCC_SAFE_CHECK_ARGUMENT(!is_captured_,
                            "barrier cannot be captured in a graph: it needs the host");
    const c10::Stream stream = context_->barrier_stream();
    Event(stream_).block(stream);
    if (state_.last_end) {
      state_.last_end->block(stream);
    }
    return std::make_shared<DeviceBarrier>(stream);
  }

 private:
  // The host gate.
  std::shared_ptr<CheckCall> compare_now() {
    auto check = std::make_shared<CheckCall>(ops_, request_.timeout);
    context_->run(check);
    return check;
  }

  // An async call runs on our stream. Instead of using record_stream(), we hold its tensors until
  // the caller's stream waits for the call, so that their memory can then be reused at once.
  void choose_stream(bool is_async) {
    if (is_async) {
      tensors_ = std::make_unique<StorageGuard>(ops_, &group_);
      Event(stream_).block(context_->stream());
      stream_ = context_->stream();
    }
    if (state_.last_end) {
      state_.last_end->block(stream_);
    }
    if (!is_async) {
      context_->last_awaited = group_.calls_made();
    }
    guard_.emplace(stream_);
  }

  std::shared_ptr<const Event> record_end(bool is_timed = false) {
    auto end = std::make_shared<const Event>(stream_, is_timed);
    if (!is_captured_) {
      state_.last_end = end;
    }
    return end;
  }

  // For work that depends on no other rank, which the watchdog need not track.
  PendingWorkPtr finish_untracked(const Call& call) {
    auto work = std::make_shared<PendingWork>(call, nullptr);
    work->set_end(record_end());
    return work;
  }

  // A closed gate would keep a pair's thread from connecting, if their streams shared a hardware
  // queue.
  bool may_use_device_gate() const {
    return context_->has_gates() && !context_->keeps_gpu() && !context_->has_failed &&
           PairCommunicator::pending_launches() == 0;
  }

  // Enqueues `kernels` so that they run only if `call`, which has been submitted, succeeds.
  PendingWorkPtr launch_after(const CallPtr& call, Gate::Ticket ticket, const auto& kernels) {
    const bool is_gated = !call->done();
    raise_if_failed(*call);
    auto work = std::make_shared<PendingWork>(*call, call, std::move(tensors_));
    if (!request_.async) {
      work->demand();
    }
    try {
      context_->pending().launch(work, [&] {
        work->set_start(stream_);
        if (is_gated) {
          Gate::block(stream_, ticket);
        }
        kernels();
        work->set_end(record_end(true));
      });
    } catch (const std::exception& error) {
      // The other ranks will launch, and wait for this one.
      throw Error(failure_of(work->name(context_->group_info()), context_->fail(error)));
    }
    group_.hurry(*call);
    return work;
  }

  PendingWorkPtr through_vendor(std::shared_ptr<CheckCall> check) {
    choose_stream(request_.async);
    std::vector<FlatCall> calls = flatten_for_vendor();
    // NCCL connects when it first uses an algorithm, and blocks the host until all ranks do.
    const bool is_new = state_.algorithms_seen.insert(algorithm_key(ops_)).second;
    if (!check && !is_new && may_use_device_gate()) {
      check = std::make_shared<CheckCall>(ops_, request_.timeout);
      check->ticket = state_.gate.issue();
      group_.submit(check, true);
    } else if (!check) {
      check = compare_now();
    }
    return launch_after(check, check->ticket, [&] { launch_on_vendor(calls); });
  }

  std::vector<FlatCall> flatten_for_vendor() const {
    return flatten(ops_, context_->group_info().rank, context_->device().is_cuda());
  }

  void launch_on_vendor(std::vector<FlatCall>& calls) const {
    engines_.vendor()->launch_collectives(calls);
    std::ranges::for_each(calls, &FlatCall::copy_back);
    ++engines_.vendor_calls;
  }

  PendingWorkPtr capture(bool is_supported) {
    engines_.check_may_capture(ops_.front().signature.kind);
    UCC_SAFE_CHECK_ARGUMENT(is_supported, call_name(ops_.front().signature.kind),
                            " cannot be captured in a graph: this call needs the host");
    std::vector<FlatCall> calls = flatten_for_vendor();
    const auto check = compare_now();
    context_->has_untracked_kernels = true;
    launch_on_vendor(calls);
    return finish_untracked(*check);
  }

  // The host launches kernels between UCC's rounds, so a gate cannot be used and the caller waits.
  PendingWorkPtr through_ucc() {
    choose_stream(false);
    Transfer transfer(engines_.transport(), context_->group_info(), ops_);
    const auto check = std::make_shared<CheckCall>(ops_, request_.timeout);
    check->commits_transfer = true;
    group_.submit(check, true);
    try {
      context_->wait_until([&] {
        group_.poll();
        drive(transfer, *check);
        return check->done();
      });
    } catch (const std::exception& error) {
      const std::runtime_error ucc_error(
          cat("ucc on ", context_->device(), ": ", first_line(error)));
      throw Error(failure_of(name_call(*check, context_->group_info()), context_->fail(ucc_error)));
    }
    raise_if_failed(*check);
    ++engines_.ucc_calls;
    return finish_untracked(*check);
  }

  // UCC may move data only while it is polled, so do not sleep during an exchange.
  void drive(Transfer& transfer, CheckCall& check) const {
    if (check.is_transferred) {
      engines_.transport()
          ->poll_ignoring_errors();  // peers may still need this rank's last answers
    } else if (check.is_compared && !check.done()) {
      bool is_over = transfer.advance();
      for (Stopwatch spent;
           !is_over && transfer.exchanging() && spent.elapsed() < kCancelCheckInterval;) {
        std::this_thread::yield();
        is_over = transfer.advance();
      }
      check.transfer_progress = transfer.progress();
      check.is_transferred = is_over;
      group_.poll();
    }
  }

  PendingWorkPtr through_host() {
    engines_.check_may_stage(ops_.front().signature.kind);
    // The size of a sparse result is not known before the call is over.
    const bool is_gated =
        request_.async && may_use_device_gate() && std::ranges::none_of(ops_, is_sparse);
    choose_stream(is_gated);
    TensorOps host;
    std::ranges::transform(ops_, std::back_inserter(host), copy_to_host);
    const auto upload = [&] {
      for (std::size_t i = 0; i < host.size(); ++i) {
        copy_from_host(host[i], ops_[i]);
      }
    };
    const auto call = std::make_shared<StagedCall>(host, *context_, stream_, request_.timeout);
    if (is_gated) {
      call->ticket = state_.gate.issue();
      group_.submit(call);
      return launch_after(call, call->ticket, upload);
    }
    context_->run(call);
    upload();
    return finish_untracked(*call);
  }

  PendingWorkPtr copy_to_self() {
    const auto check = compare_now();
    if (!is_captured_) {
      choose_stream(false);
    }
    const BelowAutograd guard;
    const bool overlaps = ops_.size() > 1 && ops_overlap(ops_);
    Tensors inputs;
    for (const TensorOp& tensor_op : ops_) {
      const at::Tensor& output = tensor_op.out.tensors[0];
      const at::Tensor& input = tensor_op.in.tensors.empty() ? output : tensor_op.in.tensors[0];
      const bool is_overwritten = overlaps || (!input.is_same(output) && input.is_alias_of(output));
      inputs.push_back(is_overwritten ? input.clone() : input);
    }
    for (std::size_t i = 0; i < ops_.size(); ++i) {
      const at::Tensor& output = ops_[i].out.tensors[0];
      if (ops_[i].writes_out && !inputs[i].is_same(output)) {
        output.copy_(inputs[i].reshape(output.sizes()));
      }
      if (ops_[i].factor != 1) {
        output.mul_(ops_[i].factor);
      }
    }
    return finish_untracked(*check);
  }

  const ContextPtr& context_;
  Group& group_;
  EngineSelection& engines_;
  DeviceContext::LaunchState& state_;
  const Request& request_;
  c10::Stream stream_;
  const bool is_captured_;
  TensorOps ops_;
  std::unique_ptr<StorageGuard> tensors_;
  std::optional<c10::StreamGuard> guard_;
};

}  // namespace

WorkPtr launch_collective(const ContextPtr& context, TensorOps ops, const Request& request) {
  const bool has_work = needs_work(request.async);
  Tensors outputs = has_work ? outputs_of(ops) : Tensors();
  PendingWorkPtr work = Launch(context, request).run(std::move(ops));
  return has_work ? c10::make_intrusive<DeviceWork>(context, std::move(work), std::move(outputs))
                  : nullptr;
}

WorkPtr launch_barrier(const ContextPtr& context, const Request& request) {
  return start_call(context->shared_group(), Launch(context, request).make_barrier(), request);
}

void connect(const ContextPtr& context, Seconds timeout) {
  TensorOps ops(1);
  ops[0].signature.device = DeviceKind::Other;  // so that it does not pass for a barrier
  const Request request{timeout};
  Launch(context, request).decide(ops);
}

}  // namespace ucc_safe
