// Puts a deadline and Ctrl-C on someone else's blocking call.
#pragma once

#include <future>
#include <memory>
#include <type_traits>

#include "common/clock.h"
#include "common/error.h"
#include "common/process.h"

namespace ucc_safe {

// Runs one errand at a time on a thread that it keeps between them. For one thread.
class Errands {
 public:
  Errands() = default;
  Errands(const Errands&) = delete;
  Errands& operator=(const Errands&) = delete;
  ~Errands();

  // Returns the result of `work`. If `watch` throws first, the thread is left to finish alone, so
  // `work` must own all that it touches.
  template <typename Work>
  std::invoke_result_t<Work> run(Work work, const Watch& watch) {
    auto errand =
        std::make_shared<std::packaged_task<std::invoke_result_t<Work>()>>(std::move(work));
    auto result = errand->get_future();
    hand_over([errand] { (*errand)(); });
    try {
      while (result.wait_for(kWatchInterval) != std::future_status::ready) {
        watch();
      }
    } catch (...) {
      dismiss();
      thread_.detach();
      throw;
    }
    return result.get();
  }

 private:
  struct Desk;

  void hand_over(std::function<void()> errand);
  void dismiss();

  std::shared_ptr<Desk> desk_;
  std::thread thread_;
};

template <typename Work>
std::invoke_result_t<Work> run_errand(Work work, const Watch& watch) {
  return Errands().run(std::move(work), watch);
}

}  // namespace ucc_safe
