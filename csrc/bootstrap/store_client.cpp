#include "bootstrap/store_client.h"

#include "common/blocking_pool.h"

#include "common/log.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr Seconds kBriefTimeout = 250ms;
constexpr Seconds kDiagnosisTime = 500ms;

}  // namespace

StoreClient::StoreClient(std::shared_ptr<Store> store, GroupInfo group_info, Seconds timeout,
                         CancelCheck cancel_check)
    : store_(std::move(store)),
      group_info_(std::move(group_info)),
      timeout_(timeout),
      call_timeout_(std::max<Seconds>(timeout, 1s)),
      cancel_check_(std::move(cancel_check)) {}

template <typename Access>
auto StoreClient::access(Access call) {
  std::string cause;
  try {
    Stopwatch waited;
    return run_blocking(
        [call = std::move(call), store = store_] { return call(*store); },
        [&] {
          const Seconds stalled = waited.elapsed();
          if (stalled > kDiagnosisTime) {
            stall_handler_(stalled);
          }
          cancel_check_();
          if (stalled > call_timeout_) {
            throw std::runtime_error(cat("no answer in ", call_timeout_.count(), " s"));
          }
        });
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    cause = first_line(error);
  }
  await_diagnosis();  // the rank that hosts the store may have died
  throw Error(
      failure({0}, cat("the store failed (rank 0 or its launcher usually hosts it): ", cause)));
}

void StoreClient::put(const std::string& key, std::uint64_t nonce, std::uint32_t round,
                      std::string payload) {
  const StoreEnvelope envelope{nonce, round, group_info_.rank, group_info_.size(),
                               std::move(payload)};
  access([key, value = encode_envelope(envelope)](Store& store) { store.put(key, value); });
}

std::optional<std::string> StoreClient::peek(const std::string& key) {
  return access([key](Store& store) { return store.peek(key); });
}

std::int64_t StoreClient::add(const std::string& counter, std::int64_t amount) {
  return access([counter, amount](Store& store) { return store.add(counter, amount); });
}

void StoreClient::erase(std::vector<std::string> keys) {
  access([keys = std::move(keys)](Store& store) {
    for (const std::string& key : keys) {
      store.erase(key);
    }
  });
}

bool StoreClient::wait_until(const std::function<bool()>& ready, Seconds limit) {
  // Larger groups poll less often, to limit the load on the store.
  const Seconds longest_pause =
      std::min<Seconds>(10ms + 200us * group_info_.size(), kCancelCheckInterval);
  Stopwatch waited;
  while (!ready()) {
    cancel_check_();
    const Seconds elapsed = waited.elapsed();
    if (elapsed >= limit) {
      return false;
    }
    std::this_thread::sleep_for(
        std::min<Seconds>(20us * group_info_.size() + elapsed / 8, longest_pause));
  }
  return true;
}

void StoreClient::await_diagnosis() {
  wait_until([] { return false; }, call_timeout_ == kBriefTimeout ? 0s : kDiagnosisTime);
}

void StoreClient::best_effort(const std::function<void()>& steps) {
  const Seconds call_timeout = std::exchange(call_timeout_, kBriefTimeout);
  const CancelCheck cancel_check = std::exchange(cancel_check_, [] {});
  try {
    steps();
  } catch (const std::exception& error) {
    log(Level::Debug, error.what());
  }
  call_timeout_ = call_timeout;
  cancel_check_ = cancel_check;
}

Failure StoreClient::failure(std::vector<int> ranks, const std::string& cause) const {
  return {Failure::Kind::Bootstrap, std::move(ranks),
          cat("cannot make group \"", group_info_.name, "\": ", cause)};
}

Failure StoreClient::damaged_record(int writer, const Malformed& error) const {
  const int global_rank = group_info_.ranks[writer];
  return failure({global_rank}, cat("the store gave rank ", group_info_.own_global_rank(),
                                    " a damaged record of rank ", global_rank, ": ", error.what()));
}

std::optional<Failure> StoreClient::mismatch(const char* what,
                                             const std::vector<RankValue>& values) const {
  if (all_equal(values, &RankValue::text)) {
    return std::nullopt;
  }
  return describe_mismatch(Failure::Kind::Bootstrap,
                           failure({}, cat("ranks disagree on ", what)).message, values);
}

}  // namespace ucc_safe
