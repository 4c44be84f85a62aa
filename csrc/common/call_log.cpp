#include "common/call_log.h"

#include <poll.h>
#include <sched.h>

#include "common/process.h"

namespace ucc_safe {

CallLog& CallLog::instance() { return per_process<CallLog>(); }

void CallLog::lock() {
  while (busy_.exchange(true, std::memory_order_acquire)) {
    sched_yield();
  }
}

CallLog::Ticket CallLog::record(std::string_view group, std::uint64_t number,
                                const Signature& signature) {
  lock();
  const Ticket ticket = next_++;
  Entry& entry = ring_[ticket % kLength];
  entry.group.clear();
  entry.group << group;
  entry.number = number;
  entry.signature = signature;
  entry.finished = false;
  refusal_.clear();
  unlock();
  return ticket;
}

void CallLog::finish(Ticket ticket) {
  lock();
  if (next_ - ticket <= kLength) {
    ring_[ticket % kLength].finished = true;
  }
  unlock();
}

void CallLog::record_refusal(std::string_view reason) {
  lock();
  refusal_.clear();
  refusal_ << reason;
  unlock();
}

void CallLog::copy_to(Snapshot& snapshot) {
  bool locked = false;
  for (int waited_ms = 0; !locked && waited_ms < 100; ++waited_ms) {
    locked = !busy_.exchange(true, std::memory_order_acquire);
    poll(nullptr, 0, locked ? 0 : 1);
  }
  snapshot.size = std::min<std::size_t>(next_, kLength);
  for (std::size_t i = 0; i < snapshot.size; ++i) {
    snapshot.entries[i] = ring_[(next_ - snapshot.size + i) % kLength];
  }
  snapshot.refusal = refusal_;
  if (locked) {
    unlock();
  }
}

FixedText<319> describe(const CallLog::Entry& entry) {
  FixedText<319> text;
  text << describe(entry.signature).view()
       << (is_message(entry.signature.kind) ? " (message " : " (call ") << entry.number
       << " of group \"" << entry.group.view() << "\"" << (entry.finished ? ")" : ", unfinished)");
  return text;
}

}  // namespace ucc_safe
