// The files that a failing rank writes: its report, and the error file that torchrun reads.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/text.h"

namespace ucc_safe {

struct ReportOptions {
  std::string job;
  int rank = 0;
  int world_size = 1;
  std::string report_dir;  // empty for no reports
  std::string error_file;  // TORCHELASTIC_ERROR_FILE, or empty
};

struct Incident {
  std::string_view kind;  // "signal", "exception", "stall" or the name of one of our errors
  std::string_view message;
  std::string_view traceback;
  std::span<const int> ranks;   // the ranks at fault; empty means this rank
  bool fatal = false;           // the process is ending
  bool is_root_cause = false;   // later incidents are consequences, and are not reported
  bool is_provisional = false;  // any later incident replaces it
};

// Call this whenever a default group is created.
void configure_reports(const ReportOptions& options);

// The functions below are async-signal-safe, and do nothing in a forked child.

// The report keeps a job's first incident, unless this rank later dies by its own fault. Only a
// fatal incident goes to the error file.
void report(const Incident& incident);
// Removes the report, if it is provisional.
void withdraw_provisional_report();

// "rank 2 (node7, pid 4411)"; empty if this process has no rank.
FixedText<319> describe_process();
int own_rank();

}  // namespace ucc_safe
