// The little that the native tests need of a framework.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "common/clock.h"

#define CHECK(condition)                                                           \
  do {                                                                             \
    if (!(condition)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      std::_Exit(1);                                                               \
    }                                                                              \
  } while (false)

namespace ucc_safe {

template <typename Condition>
bool eventually(Condition condition, Seconds limit = 30s) {
  for (const auto start = Clock::now(); !condition(); std::this_thread::sleep_for(1ms)) {
    if (Clock::now() - start > limit) {
      return false;
    }
  }
  return true;
}

}  // namespace ucc_safe
