#include "collectives/pipeline.h"

namespace ucc_safe {

Task Pipeline::run() {
  co_await network_.check();
  const std::size_t count = chunks();
  const std::size_t depth = in_flight_.size();
  for (std::size_t started = 0, finished = 0; finished < count;) {
    if (started < count && started - finished < depth) {
      Slot& slot = network_.slots[started % depth];
      slot.tag = static_cast<int>(started % depth);
      slot.chunk = started++;
      Task stage = before(slot);
      co_await finish(stage);
      in_flight_[slot.tag] = across(slot);
      in_flight_[slot.tag].step();
    } else {
      Slot& slot = network_.slots[finished++ % depth];
      co_await finish(in_flight_[slot.tag]);
      Task stage = after(slot);
      co_await finish(stage);
    }
  }
}

// Meanwhile, the chunks in flight go on.
Task Pipeline::finish(Task& task) {
  const auto step = [](Task& one) { return one && !one.done() && one.step(); };
  step(task);
  while (!task.done()) {
    co_await until([&] {
      bool advanced = step(task);
      for (Task& other : in_flight_) {
        advanced |= &other != &task && step(other);
      }
      return advanced;
    });
  }
}

}  // namespace ucc_safe
