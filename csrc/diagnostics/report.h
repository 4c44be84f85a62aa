// The files that a failing rank leaves: its report, and the error file that torchrun reads.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/text.h"

namespace ucc_safe {

struct Reporter {
  std::string job;
  int rank = 0;
  int world_size = 1;
  std::string report_dir;  // empty for no reports
  std::string error_file;  // TORCHELASTIC_ERROR_FILE, or empty
};

struct Incident {
  std::string_view kind;  // "signal", "exception" or the name of one of our errors
  std::string_view message;
  std::string_view traceback;
  std::span<const int> ranks;  // at fault; empty means this rank
  bool fatal = false;          // the process is ending
  bool explains_rest = false;  // what goes wrong after it is a consequence, and is not reported
};

// Called whenever a default group is made.
void configure_reports(const Reporter& reporter);

// The rest is async-signal-safe, and does nothing in a forked child.

// Keeps the first incident of a job, unless this rank then dies of a cause of its own. Only a fatal
// incident goes to the error file.
void report(const Incident& incident);

// "rank 2 (node7, pid 4411)"; empty if this process has no rank.
FixedText<319> own_name();
int own_rank();

}  // namespace ucc_safe
