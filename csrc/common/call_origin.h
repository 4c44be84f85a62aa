// Where in the program a call was made, for comparing calls and for errors.
#pragma once

#include <atomic>

#include "common/text.h"

namespace ucc_safe {

// Written by the thread that makes the call. Reading its Python stack takes the GIL, so a thread
// that waits for its call does that only on request.
struct CallOrigin {
  FixedText<95> label;      // the innermost record_function() scope
  std::uint32_t layer = 0;  // a digest of the label if it is FSDP's or ours, for comparing; else 0
  std::uint32_t callback = 0;  // PendingFutures::current()
  int depth = 0;               // PendingFutures::depth()

  std::atomic<bool> is_requested{false};
  std::atomic<bool> is_located{false};  // the fields below may be read
  FixedText<191> place;                 // "train.py:88 in step, on thread MainThread"
  std::string remark;                   // " while handling ...", or empty
  std::uint32_t stack = 0;              // a digest of the innermost functions

  // Whether ucc_safe's Python code made the call, as grow() does.
  bool is_internal() const { return label.view().starts_with("ucc_safe.internal."); }

  // Continues the sentence "rank 2 made it".
  std::string text() const {
    return cat(place.view().empty() ? " outside Python" : " at ", place.view(),
               label.view().empty() ? "" : cat(", under \"", label.view(), "\""), remark);
  }
};

}  // namespace ucc_safe
