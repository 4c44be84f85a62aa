#include "bootstrap/store_client.h"

#include "common/log.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr Seconds kBrief = 250ms;
constexpr Seconds kDiagnosisTime = 500ms;

}  // namespace

Meeting::Meeting(std::shared_ptr<Store> store, Party party, Seconds timeout, Watch watch)
    : store_(std::move(store)),
      party_(std::move(party)),
      timeout_(timeout),
      store_limit_(std::max<Seconds>(timeout, 1s)),
      watch_(std::move(watch)) {}

template <typename Access>
auto Meeting::access(Access call) {
  std::string trouble;
  try {
    Stopwatch waited;
    return errands_.run(
        [call = std::move(call), store = store_] { return call(*store); },
        [&] {
          const Seconds silence = waited.elapsed();
          if (silence > kDiagnosisTime) {
            store_watch_(silence);
          }
          watch_();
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

void Meeting::put(const std::string& key, const Record& record) {
  access([key, value = seal(record)](Store& store) { store.put(key, value); });
}

std::optional<std::string> Meeting::peek(const std::string& key) {
  return access([key](Store& store) { return store.peek(key); });
}

std::int64_t Meeting::add(const std::string& counter, std::int64_t amount) {
  return access([counter, amount](Store& store) { return store.add(counter, amount); });
}

void Meeting::erase(std::vector<std::string> keys) {
  access([keys = std::move(keys)](Store& store) {
    for (const std::string& key : keys) {
      store.erase(key);
    }
  });
}

bool Meeting::wait_until(const std::function<bool()>& ready, Seconds limit) {
  // The more ranks poll one store, the less often each may.
  const Seconds longest_pause = std::min<Seconds>(10ms + 200us * party_.size(), kWatchInterval);
  Stopwatch waited;
  while (!ready()) {
    watch_();
    const Seconds elapsed = waited.elapsed();
    if (elapsed >= limit) {
      return false;
    }
    std::this_thread::sleep_for(
        std::min<Seconds>(20us * party_.size() + elapsed / 8, longest_pause));
  }
  return true;
}

void Meeting::await_diagnosis() {
  wait_until([] { return false; }, store_limit_ == kBrief ? 0s : kDiagnosisTime);
}

void Meeting::try_briefly(const std::function<void()>& last_steps) {
  const Seconds store_limit = std::exchange(store_limit_, kBrief);
  const Watch watch = std::exchange(watch_, [] {});
  try {
    last_steps();
  } catch (const std::exception& error) {
    log(Level::Debug, error.what());
  }
  store_limit_ = store_limit;
  watch_ = watch;
}

Failure Meeting::failure(std::vector<int> ranks, const std::string& cause) const {
  return {Failure::Kind::Bootstrap, std::move(ranks),
          cat("cannot make group \"", party_.name, "\": ", cause)};
}

}  // namespace ucc_safe
