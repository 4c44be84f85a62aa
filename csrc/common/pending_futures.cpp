#include "common/pending_futures.h"

#include "common/doorbell.h"
#include "common/hash.h"
#include "common/process.h"
#include "common/weak_registry.h"

namespace ucc_safe {
namespace {

thread_local const PendingFutures::CallbackScope* innermost_scope = nullptr;

}  // namespace

PendingFutures::CallbackScope::CallbackScope(PendingFutures& futures, std::uint64_t call, int depth)
    : futures_(futures), call_(call), depth_(depth), outer_(std::exchange(innermost_scope, this)) {}

PendingFutures::CallbackScope::~CallbackScope() {
  innermost_scope = outer_;
  const std::scoped_lock lock(futures_.mutex_);
  futures_.size_ -= futures_.depths_.erase(call_);
}

std::shared_ptr<PendingFutures> PendingFutures::make(std::uint64_t group) {
  auto futures = std::make_shared<PendingFutures>();
  futures->group_ = group;
  per_process<WeakRegistry<PendingFutures>>().add(futures);
  return futures;
}

std::uint32_t PendingFutures::id_of(std::uint64_t call) const {
  return group_ == 0 || call == 0 ? 0 : mix(group_, call) | 1;
}

std::uint32_t PendingFutures::current() {
  return innermost_scope == nullptr ? 0 : innermost_scope->futures_.id_of(innermost_scope->call_);
}

bool PendingFutures::is_pending(std::uint32_t future, int depth) {
  const auto has_it = [&](const auto& futures) {
    const std::scoped_lock lock(futures->mutex_);
    return std::ranges::any_of(futures->depths_, [&](const auto& entry) {
      return futures->id_of(entry.first) == future && entry.second + 1 >= depth;
    });
  };
  return future != 0 &&
         std::ranges::any_of(per_process<WeakRegistry<PendingFutures>>().newest_first(), has_it);
}

int PendingFutures::depth() { return innermost_scope == nullptr ? 0 : innermost_scope->depth_ + 1; }

bool PendingFutures::await_turn(Seconds limit, const CancelCheck& cancel_check) {
  const CallbackScope* const scope = innermost_scope;
  if (scope == nullptr || scope->outer_ != nullptr) {  // the outer callback is waiting for this one
    return true;
  }
  // Callbacks of a lesser depth may be waiting for this one too.
  const auto is_next = [scope] {
    const std::scoped_lock lock(scope->futures_.mutex_);
    const auto& depths = scope->futures_.depths_;
    return std::none_of(depths.begin(), depths.lower_bound(scope->call_),
                        [&](const auto& earlier) { return earlier.second == scope->depth_; });
  };
  Stopwatch waited;
  poll_until([&] { return is_next() || waited.elapsed() >= limit; }, cancel_check);
  return is_next();
}

void PendingFutures::add(std::uint64_t call, int depth) {
  const std::scoped_lock lock(mutex_);
  depths_[call] = depth;
  ++size_;
}

bool PendingFutures::has_before(std::uint64_t call) const {
  const std::scoped_lock lock(mutex_);
  const auto first = depths_.lower_bound(ignored_before_);
  return first != depths_.end() && first->first < call;
}

}  // namespace ucc_safe
