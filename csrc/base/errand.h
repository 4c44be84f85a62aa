// Puts a deadline and Ctrl-C on someone else's blocking call.
#pragma once

#include <future>
#include <memory>
#include <type_traits>

#include "base/clock.h"
#include "base/error.h"
#include "base/process.h"

namespace ucc_safe {

// Runs `work` on a thread of its own and returns its result. If `watch` throws first, the thread
// is left to finish alone, so `work` must own all that it touches.
template <typename Work>
std::invoke_result_t<Work> run_errand(Work work, const Watch& watch) {
  auto errand = std::make_shared<std::packaged_task<std::invoke_result_t<Work>()>>(std::move(work));
  auto result = errand->get_future();
  std::thread thread = start_thread("ucc_safe:errand", [errand] { (*errand)(); });
  try {
    while (result.wait_for(kWatchInterval) != std::future_status::ready) {
      watch();
    }
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  return result.get();
}

}  // namespace ucc_safe
