#include "device/vendor_backend.h"

#include <ATen/ATen.h>
#include <dlfcn.h>

#include "common/blocking_pool.h"
#include "common/doorbell.h"
#include "common/error.h"
#include "common/log.h"
#include "common/process.h"
#include "device/streams.h"
#include "tensors/interpreter.h"
#include "tensors/param_comms.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

constexpr std::int64_t kTestCount = 1024;
constexpr int kNcclSuccess = 0;
constexpr int kNcclInProgress = 7;

// As the linker does for torch: a preloaded NCCL comes first.
template <typename Function>
Function* find_in_nccl(const char* name) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (void* library = found ? nullptr : dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD)) {
    found = dlsym(library, name);
  }
  return reinterpret_cast<Function*>(found);
}

// Does nothing if torch's NCCL exports no symbols.
void throw_if_nccl_has_failed(std::uintptr_t communicator) {
  static const auto get_error = find_in_nccl<int(std::uintptr_t, int*)>("ncclCommGetAsyncError");
  static const auto describe = find_in_nccl<const char*(int)>("ncclGetErrorString");
  int error = kNcclSuccess;
  if (get_error != nullptr && get_error(communicator, &error) == kNcclSuccess &&
      error != kNcclSuccess && error != kNcclInProgress) {
    throw EngineError(cat("NCCL error: ", describe(error)));
  }
}

template <typename Options>
Options options_of(const FlatCall& call) {
  Options options;
  options.asyncOp = false;
  if constexpr (requires { options.reduceOp; }) {
    options.reduceOp = call.op;
  }
  if constexpr (requires { options.rootRank; }) {
    options.rootRank = call.root;
  }
  return options;
}

// Unlike wait(), this never blocks the host. A call that ran on the current stream has no Work.
void order_current_stream(const VendorBackend::WorkPtr& work) {
  if (work) {
    work->synchronize();
  }
}

}  // namespace

bool has_finished(c10d::Work& work) {
  const bool finished = work.isCompleted();
  if (const std::exception_ptr error = work.exception()) {
    std::rethrow_exception(error);
  }
  return finished;
}

void VendorBackend::connect_for_collectives() {
  const BelowAutograd guard;
  const std::int64_t size = backend_->getSize();
  backend_->eagerConnectSingleDevice(device_);
  const at::Tensor pattern = at::arange(1, kTestCount + 1, at::kLong);
  Tensors tensors{(pattern * (backend_->getRank() + 1)).to(device_)};
  WorkPtr work = backend_->allreduce(tensors);
  order_current_stream(work);
  if (!tensors[0].cpu().equal(pattern * (size * (size + 1) / 2))) {
    throw EngineError("its test collective gave a wrong sum");
  }
  communicator_ = python::unwatched_communicator(backend_);
  const std::scoped_lock lock(health_mutex_);
  test_work_ = std::move(work);
}

void VendorBackend::connect_for_messages() {
  const BelowAutograd guard;
  backend_->eagerConnectSingleDevice(device_);
  // NCCL connects two ranks in their first message, and blocks the host until both make it.
  const at::Tensor byte = at::empty({1}, at::dtype(at::kByte).device(device_));
  const WorkPtr work = launch_message(byte);
  communicator_ = python::unwatched_communicator(backend_);
  poll_until([&] { return is_ending_ || has_finished(*work); }, [&] { check_health(); });
}

void VendorBackend::launch_collectives(std::span<FlatCall> calls) {
  const BelowAutograd guard;
  order_current_stream(calls.size() == 1 ? launch_one(calls[0]) : launch_together(calls));
}

VendorBackend::WorkPtr VendorBackend::launch_message(const at::Tensor& bytes) {
  const bool sends = backend_->getRank() == 0;
  FlatCall call(sends ? CallKind::Send : CallKind::Recv, bytes, sends ? 1 : 0);
  return launch_together({&call, 1});  // torch warns of an unbatched message
}

VendorBackend::WorkPtr VendorBackend::launch_one(FlatCall& call) {
  ++vendor_launches;
  switch (call.kind) {
    case CallKind::AllReduce:
      return backend_->allreduce(call.out, options_of<c10d::AllreduceOptions>(call));
    case CallKind::Reduce: return backend_->reduce(call.out, options_of<c10d::ReduceOptions>(call));
    case CallKind::ReduceScatter:
      return backend_->_reduce_scatter_base(call.out[0], call.in[0],
                                            options_of<c10d::ReduceScatterOptions>(call));
    case CallKind::Broadcast:
      return backend_->broadcast(call.out, options_of<c10d::BroadcastOptions>(call));
    case CallKind::AllGather:
      return backend_->_allgather_base(call.out[0], call.in[0],
                                       options_of<c10d::AllgatherOptions>(call));
    case CallKind::Send: return backend_->send(call.out, call.root, 0);
    case CallKind::Recv: return backend_->recv(call.out, call.root, 0);
    default: return backend_->alltoall(call.out, call.in, options_of<c10d::AllToAllOptions>(call));
  }
}

VendorBackend::WorkPtr VendorBackend::launch_together(std::span<FlatCall> calls) {
  const BelowAutograd guard;
  backend_->startCoalescing();
  try {
    for (FlatCall& call : calls) {
      launch_one(call);
    }
  } catch (...) {
    backend_->endCoalescing();  // or the thread's open NCCL group would absorb all later calls
    throw;
  }
  return backend_->endCoalescing();
}

void VendorBackend::check_health() const {
  const std::scoped_lock lock(health_mutex_);
  if (test_work_ && !is_ending_) {
    has_finished(*test_work_);
  }
  if (communicator_ != 0 && !is_ending_) {
    throw_if_nccl_has_failed(communicator_);
  }
}

void VendorBackend::end_in_background(bool healthy) {
  if (is_ending_.exchange(true)) {
    return;
  }
  store_->close();
  const auto end = [this, self = shared_from_this(), healthy] {
    dedicate_thread_to(device_);
    if (communicator_ != 0) {
      const std::scoped_lock lock(health_mutex_);  // waits for a check that is using it
    }
    try {
      healthy ? backend_->shutdown() : backend_->abort();
    } catch (const std::exception& error) {
      log(Level::Warning, cat("cannot close a communicator on ", device_, ": ", first_line(error)));
    }
    const std::scoped_lock lock(health_mutex_);
    test_work_.reset();  // on another thread, destroying its events might open device 0
    has_ended_ = true;
  };
  // A healthy one may be left as it is, and its caller may be a destructor.
  healthy ? void(try_run_in_pool(end)) : run_in_pool(end);
}

}  // namespace ucc_safe
