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

// Gloo's work cannot be cancelled, so it gets only staging buffers, which it keeps alive. Nor can
// it be polled, so a pool thread waits for it.
struct PendingStep {
  void wait() {
    try {
      for (const auto& work : works) {
        work->wait();
      }
    } catch (const std::exception& thrown) {
      error = thrown.what();
    }
    is_done.store(true, std::memory_order_release);
    Doorbell::own().ring();
  }

  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  std::vector<at::Tensor> received;
  std::optional<std::string> error;  // the pool thread's, until is_done
  std::atomic<bool> is_done{false};
};

class GlooEngine final : public NetworkEngine {
 public:
  explicit GlooEngine(const c10::intrusive_ptr<c10d::Backend>& gloo)
      : gloo_(gloo), channel_(gloo) {}
  GlooEngine(const GlooEngine&) = delete;
  GlooEngine& operator=(const GlooEngine&) = delete;

  // Destroying a Gloo group waits for its work.
  ~GlooEngine() override {
    if (!released_) {
      leak(std::make_shared<c10::intrusive_ptr<c10d::Backend>>(gloo_));
    }
  }

  Traits traits() const override { return {.notifies = true, .needs_drain = true}; }

  Task transfer(const Step& step) override {
    const std::shared_ptr<PendingStep> pending = start(step);
    run_in_pool([pending] { pending->wait(); });
    co_await until([&] { return pending->is_done.load(std::memory_order_acquire); });
    if (const auto& error = pending->error) {
      throw EngineError(*error);
    }
    for (std::size_t i = 0; i < step.receives.size(); ++i) {
      const Bytes into = step.receives[i].bytes;
      std::memcpy(into.data(), pending->received[i].const_data_ptr(), into.size());
    }
  }

  Channel& channel() override { return channel_; }

  void release() override {
    channel_.disconnect();
    released_ = true;
  }

 private:
  std::shared_ptr<PendingStep> start(const Step& step) try {
    // Gloo's work captures thread-local state, such as a profiler or dispatch mode. Give it none.
    const at::ThreadLocalStateGuard guard(empty_state_);
    const int tag = GlooChannel::kTags + step.tag;
    auto pending = std::make_shared<PendingStep>();
    for (const auto& [peer, bytes] : step.receives) {
      std::vector<at::Tensor> staging{at::empty({std::ssize(bytes)}, at::kByte)};
      pending->received.push_back(staging[0]);
      pending->works.push_back(gloo_->recv(staging, peer, tag));
    }
    for (const auto& [peer, bytes] : step.sends) {
      std::vector<at::Tensor> staging{at::empty({std::ssize(bytes)}, at::kByte)};
      copy_bytes(static_cast<std::byte*>(staging[0].mutable_data_ptr()), bytes);
      pending->works.push_back(gloo_->send(staging, peer, tag));
    }
    return pending;
  } catch (const std::exception& error) {
    throw EngineError(error.what());
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
  const at::ThreadLocalState empty_state_ =
      run_blocking([] { return at::ThreadLocalState(); }, [] {});
  GlooChannel channel_;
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
