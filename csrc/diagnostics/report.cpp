#include "diagnostics/report.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdio>
#include <ctime>
#include <filesystem>

#include "common/bytes.h"
#include "common/call_log.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/process.h"
#include "common/scope_exit.h"
#include "diagnostics/json.h"

namespace ucc_safe {
namespace {

constexpr int kReportVersion = 1;
constexpr std::size_t kMaxRanks = 8192;

using Path = FixedText<PATH_MAX>;

// Preallocated, because a signal handler cannot allocate.
struct State {
  std::atomic<bool> busy{false};  // guards the rest
  pid_t pid = 0;
  int rank = 0;
  int world_size = 1;
  FixedText<31> job;
  FixedText<255> host;
  Path report_file;
  Path error_file;
  Path temporary;
  bool reported = false;
  bool is_provisional = false;
  bool root_cause_seen = false;
  CallLog* call_log = nullptr;
  CallLog::Snapshot calls;
  JsonText json;
};

constinit std::atomic<State*> shared_state{nullptr};

State* own_state() {
  State* state = shared_state.load();
  return state != nullptr && state->pid == getpid() ? state : nullptr;
}

// Locks the state. After a second it proceeds without the lock, since the holder may have crashed.
auto lock_state(State& state) {
  wait_briefly(1s, [&] { return !state.busy.exchange(true); });
  return ScopeExit([&state] { state.busy = false; });
}

// Writes through a rename, so that readers never see a partial file.
void save(State& state, const Path& path) {
  state.temporary.clear();
  state.temporary << path.view() << "." << state.pid << ".tmp";
  const int fd = open(state.temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (fd < 0) {
    return;
  }
  write_all(fd, state.json.view());
  const bool whole = std::cmp_equal(lseek(fd, 0, SEEK_CUR), state.json.view().size());
  if (close(fd) != 0 || !whole || rename(state.temporary.c_str(), path.c_str()) != 0) {
    unlink(state.temporary.c_str());
  }
}

void write_report(State& state, const Incident& incident, const timespec& now) {
  auto& json = state.json;
  json.clear();
  json << "{\"version\": " << kReportVersion << ", ";
  json << JsonField{"job", state.job.view()} << ", \"rank\": " << state.rank
       << ", \"world_size\": " << state.world_size << ", ";
  json << JsonField{"host", state.host.view()};
  FixedText<7> micros;
  micros << 1'000'000 + now.tv_nsec / 1000;
  json << ", \"pid\": " << state.pid << ", \"time\": " << now.tv_sec << "."
       << micros.view().substr(1) << ",\n \"failure\": {";
  json << JsonField{"kind", incident.kind};
  json << ", " << JsonField{"message", incident.message};
  const auto ranks = incident.ranks.empty() ? std::span<const int>(&state.rank, 1) : incident.ranks;
  json << ", \"ranks\": [" << ranks[0];
  for (const int rank : window(ranks, 1, kMaxRanks)) {
    json << ", " << rank;
  }
  json << "], " << JsonField{"traceback", incident.traceback};
  json << "},\n \"calls\": [";
  state.call_log->copy_to(state.calls);
  for (std::size_t i = 0; i < state.calls.size; ++i) {
    const CallLog::Entry& call = state.calls.entries[i];
    json << (i == 0 ? "\n  {" : ",\n  {");
    json << JsonField{"group", call.group.view()};
    json << ", \"number\": " << call.number << ", ";
    json << JsonField{"call", describe(call.signature).view()};
    json << ", \"finished\": " << (call.finished ? "true" : "false") << "}";
  }
  json << "]}\n";
  save(state, state.report_file);
}

void write_error_file(State& state, const Incident& incident, const timespec& now) {
  // torchrun takes the earliest timestamp, in whole seconds, as the root cause. So a rank that
  // failed because of another reports a later time.
  const bool caused_by_peer = !incident.ranks.empty() && !contains(incident.ranks, state.rank);
  auto& json = state.json;
  json.clear();
  json << "{\"message\": {" << JsonField{"message", incident.message};
  json << R"(, "extraInfo": {"timestamp": ")" << now.tv_sec + (caused_by_peer ? 2 : 0)
       << R"(", "py_callstack": ")";
  if (incident.kind == "signal") {
    json << JsonEscaped{incident.message} << "\\n";
  }
  json << JsonEscaped{incident.traceback} << "\"}}}\n";
  save(state, state.error_file);
}

}  // namespace

void configure_reports(const ReportOptions& options) {
  auto& state = per_process<State>();
  const auto lock = lock_state(state);
  const auto assign = [](auto& text, std::string_view value) {
    text.clear();
    text << value;
  };
  std::string report_file;
  if (!options.report_dir.empty()) {
    std::error_code ignored;
    const auto folder = std::filesystem::absolute(options.report_dir, ignored);
    std::filesystem::create_directories(folder, ignored);
    const bool is_new = !state.report_file.view().starts_with((folder / "rank-").string());
    if (is_new && (access(folder.c_str(), W_OK | X_OK) != 0 ||
                   !std::filesystem::is_directory(folder, ignored))) {
      log(Level::Warning, cat("cannot write reports to UCC_SAFE_REPORT_DIR ", folder));
    }
    report_file = folder / cat("rank-", options.rank, "-", options.job, ".json");
  }
  assign(state.report_file, report_file);
  assign(state.error_file, options.error_file);
  assign(state.job, options.job);
  assign(state.host, host_name());
  state.pid = getpid();
  state.rank = options.rank;
  state.world_size = options.world_size;
  state.reported = state.is_provisional = state.root_cause_seen = false;
  state.call_log = &CallLog::instance();
  shared_state = &state;
}

void report(const Incident& incident) {
  State* state = own_state();
  if (state == nullptr) {
    return;
  }
  const auto lock = lock_state(*state);
  if (state->root_cause_seen) {
    return;
  }
  state->root_cause_seen = incident.is_root_cause;
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  const bool own_cause = incident.fatal && incident.ranks.empty();
  if (!state->report_file.view().empty() && (own_cause || !state->reported)) {
    write_report(*state, incident, now);
    state->reported = !incident.is_provisional;
    state->is_provisional = incident.is_provisional;
  }
  // Keep an existing error file: it comes from @record or from an earlier failure.
  if (incident.fatal && !state->error_file.view().empty() &&
      access(state->error_file.c_str(), F_OK) != 0) {
    write_error_file(*state, incident, now);
  }
}

void withdraw_provisional_report() {
  if (State* state = own_state()) {
    const auto lock = lock_state(*state);
    if (std::exchange(state->is_provisional, false)) {
      unlink(state->report_file.c_str());
    }
  }
}

FixedText<319> describe_process() {
  FixedText<319> name;
  if (const State* state = own_state()) {
    name << "rank " << state->rank << " (" << state->host.view() << ", pid " << state->pid << ")";
  }
  return name;
}

int own_rank() {
  const State* state = own_state();
  return state != nullptr ? state->rank : 0;
}

}  // namespace ucc_safe
