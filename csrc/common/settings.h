// The UCC_SAFE_* settings.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/admission.h"
#include "common/clock.h"
#include "common/log.h"

namespace ucc_safe {

struct Settings {
  struct Row {
    std::string name;
    std::string value;        // the effective value
    std::string fallback;     // the default
    bool must_match = false;  // on all ranks
  };

  std::vector<std::string> engines;
  bool checks = true;
  bool ucc_reductions = false;
  bool sharp = false;
  bool keep_gpu = false;
  Seconds peer_timeout{};   // kForever for never
  Seconds stall_warning{};  // likewise
  Seconds timeout{};        // likewise; caps that of every group
  bool refuses_nonfinite = false;
  std::string interface;
  std::vector<Subnet> admitted;
  std::string report_dir;
  bool crash_handlers = true;
  Level log_level = Level::Warning;
  std::vector<Row> rows;
};

// Throws std::invalid_argument, listing the valid values. `lookup` returns "" for an unset
// variable.
Settings parse_settings(const std::function<std::string(const char*)>& lookup);
Settings read_settings();

}  // namespace ucc_safe
