#include "engines/gloo/gloo_engine.h"

#include <ATen/ATen.h>
#include <ATen/ThreadLocalState.h>

#include "common/admission.h"
#include "common/blocking_pool.h"
#include "common/doorbell.h"
#include "engines/gloo/checksummed_store.h"
#include "engines/gloo/gloo_channel.h"
#include "engines/network_engine.h"

namespace ucc_safe {
namespace {

// Gloo's work cannot be cancelled, so it gets only these staging buffers, which it keeps alive.
class Buffer {
 public:
  at::Tensor reserve(std::size_t size) {
    const auto length = static_cast<std::int64_t>(size);
    if (!tensor_.defined() || tensor_.numel() < length) {
      tensor_ = at::empty({static_cast<std::int64_t>(std::bit_ceil(size))}, at::kByte);
    }
    return tensor_.narrow(0, 0, length);
  }
  std::byte* data() const { return static_cast<std::byte*>(tensor_.mutable_data_ptr()); }

 private:
  at::Tensor tensor_;
};

class GlooEngine final : public NetworkEngine {
 public:
  explicit GlooEngine(const c10::intrusive_ptr<c10d::Backend>& gloo)
      : NetworkEngine(gloo->getRank(), gloo->getSize()), gloo_(gloo), channel_(gloo) {}
  GlooEngine(const GlooEngine&) = delete;
  GlooEngine& operator=(const GlooEngine&) = delete;

  // Destroying a Gloo group waits for its work.
  ~GlooEngine() override {
    if (!released_) {
      leak(std::make_shared<c10::intrusive_ptr<c10d::Backend>>(gloo_));
    }
  }

  Traits traits() const override {
    Traits traits = network_traits();
    traits.max_shared_bytes = traits.max_peer_bytes;  // each peer's copy is staged
    traits.notifies = true;
    return traits;
  }

  Channel& channel() override { return channel_; }

  void release() override {
    channel_.disconnect();
    released_ = true;
  }

 private:
  Task allgather(ConstBytes own, Bytes all) override {
    Round round{true, std::vector<ConstBytes>(size_, own), {}, nullptr};
    for (int member = 0; member < size_; ++member) {
      round.in.push_back({own.size(), &all[member * own.size()], nullptr});
    }
    co_await alltoall(round);
  }

  Task alltoall(const Round& round) override {
    const auto future = start(round);
    co_await until([&] { return future->completed(); });
    if (future->hasError()) {
      throw EngineError(future->tryRetrieveErrorMessage());
    }
    const std::byte* next = incoming_.data();
    for (const Round::Inbound& inbound : round.in) {
      copy_bytes(inbound.into, {std::exchange(next, next + inbound.size), inbound.size});
    }
  }

  c10::intrusive_ptr<c10::ivalue::Future> start(const Round& round) {
    // Gloo's work captures thread-local state, such as a profiler or dispatch mode. Give it none.
    const at::ThreadLocalStateGuard guard(empty_state_);
    std::vector<std::int64_t> sent(size_);
    std::vector<std::int64_t> expected(size_);
    for (int member = 0; member < size_; ++member) {
      sent[member] = std::ssize(round.out[member]);
      expected[member] = static_cast<std::int64_t>(round.in[member].size);
    }
    at::Tensor input = outgoing_.reserve(c10::sum_integers(sent));
    at::Tensor output = incoming_.reserve(c10::sum_integers(expected));
    std::byte* next = outgoing_.data();
    for (const ConstBytes part : round.out) {
      copy_bytes(std::exchange(next, next + part.size()), part);
    }
    auto future = gloo_->alltoall_base(output, input, expected, sent)->getFuture();
    future->addCallback([](c10::ivalue::Future&) { Doorbell::own().ring(); });
    return future;
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
  const at::ThreadLocalState empty_state_ =
      run_blocking([] { return at::ThreadLocalState(); }, [] {});
  GlooChannel channel_;
  Buffer outgoing_;
  Buffer incoming_;
  bool released_ = false;
};

}  // namespace

EngineResult make_gloo_engine(const EngineSetup& setup) {
  const GroupInfo& group_info = setup.group_info;
  const Seconds limit = 10s + 10ms * group_info.size();
  const auto store =
      c10::make_intrusive<ChecksummedStore>(setup.store_client.store(), setup.group, "gloo");
  std::unique_ptr<Engine> engine;
  try {
    Stopwatch waited;
    engine = std::make_unique<GlooEngine>(run_blocking(
        [store, rank = group_info.rank, size = group_info.size(),
         address = setup.job.interface().address] {
          hook_torch_sockets();
          const GuardedScope guarded;
          return python::make_gloo(store, rank, size, address);
        },
        [&] {
          setup.store_client.cancel_check()();
          if (waited.elapsed() > limit) {
            throw SetupTimeout(cat("it did not connect within ", limit.count(), " s"));
          }
        }));
  } catch (...) {
    store->close();
    throw;
  }
  const std::vector<std::string> keys = store->close();
  setup.vote.agree();
  setup.store_client.best_effort([&] { setup.store_client.erase(keys); });
  return {std::move(engine), {}};
}

}  // namespace ucc_safe
