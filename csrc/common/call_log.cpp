#include "common/call_log.h"

#include <sched.h>

#include "common/clock.h"
#include "common/process.h"

namespace ucc_safe {

CallLog& CallLog::instance() { return per_process<CallLog>(); }

void CallLog::lock() {
  while (!try_lock()) {
    sched_yield();
  }
}

CallLog::Ticket CallLog::record(std::string_view group, std::uint64_t group_id,
                                std::uint64_t number, const Signature& signature) {
  timespec now{};
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  lock();
  const Ticket ticket = next_++;
  Entry& entry = ring_[ticket % kCapacity];
  entry.group.clear();
  entry.group << group;
  entry.number = number;
  entry.signature = signature;
  entry.finished = false;
  entry.group_id = group_id;
  entry.ticket = ticket;
  entry.unix_ns = now.tv_sec * 1'000'000'000 + now.tv_nsec;
  refusal_.clear();
  unlock();
  return ticket;
}

void CallLog::finish(Ticket ticket) {
  lock();
  if (next_ - ticket <= kCapacity) {
    ring_[ticket % kCapacity].finished = true;
  }
  unlock();
}

void CallLog::record_refusal(std::string_view reason) {
  lock();
  refusal_.clear();
  refusal_ << reason;
  unlock();
}

std::vector<CallLog::Entry> CallLog::last(std::size_t count) {
  std::vector<Entry> entries(std::min(count, kCapacity));
  lock();
  entries.resize(std::min<std::size_t>(entries.size(), next_));
  for (std::size_t i = 0; i < entries.size(); ++i) {
    entries[i] = ring_[(next_ - entries.size() + i) % kCapacity];
  }
  unlock();
  return entries;
}

void CallLog::copy_to(Snapshot& snapshot) {
  const bool locked = wait_briefly(100ms, [&] { return try_lock(); });
  snapshot.size = std::min<std::size_t>(next_, kLength);
  for (std::size_t i = 0; i < snapshot.size; ++i) {
    snapshot.entries[i] = ring_[(next_ - snapshot.size + i) % kCapacity];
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
