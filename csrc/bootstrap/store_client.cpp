#include "bootstrap/store_client.h"

#include "common/log.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr Seconds kBrief = 250ms;
constexpr Seconds kDiagnosisTime = 500ms;

}  // namespace

StoreClient::StoreClient(std::shared_ptr<Store> store, GroupInfo group_info, Seconds timeout,
                         CancelCheck cancel_check)
    : store_(std::move(store)),
      group_info_(std::move(group_info)),
      timeout_(timeout),
      store_limit_(std::max<Seconds>(timeout, 1s)),
      cancel_check_(std::move(cancel_check)) {}

template <typename Access>
auto StoreClient::access(Access call) {
  std::string trouble;
  try {
    Stopwatch waited;
    return blocking_pool_.run(
        [call = std::move(call), store = store_] { return call(*store); },
        [&] {
          const Seconds silence = waited.elapsed();
          if (silence > kDiagnosisTime) {
            stall_handler_(silence);
          }
          cancel_check_();
          if (silence > store_limit_) {
            throw std::runtime_error(cat("no answer in ", store_limit_.count(), " s"));
          }
        });
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    trouble = first_line(error);
  }
  await_diagnosis();  // a rank may have taken the store with it
  throw Error(
      failure({0}, cat("the store failed (rank 0 or its launcher usually hosts it): ", trouble)));
}

void StoreClient::put(const std::string& key, const StoreEnvelope& record) {
  access([key, value = encode_envelope(record)](Store& store) { store.put(key, value); });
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
  // The more ranks poll one store, the less often each may.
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
  wait_until([] { return false; }, store_limit_ == kBrief ? 0s : kDiagnosisTime);
}

void StoreClient::try_briefly(const std::function<void()>& last_steps) {
  const Seconds store_limit = std::exchange(store_limit_, kBrief);
  const CancelCheck cancel_check = std::exchange(cancel_check_, [] {});
  try {
    last_steps();
  } catch (const std::exception& error) {
    log(Level::Debug, error.what());
  }
  store_limit_ = store_limit;
  cancel_check_ = cancel_check;
}

Failure StoreClient::failure(std::vector<int> ranks, const std::string& cause) const {
  return {Failure::Kind::Bootstrap, std::move(ranks),
          cat("cannot make group \"", group_info_.name, "\": ", cause)};
}

}  // namespace ucc_safe
