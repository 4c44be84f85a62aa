// Lets the ranks of a group agree on whether to use an engine for their devices.
#pragma once

#include <c10/core/Device.h>

#include "collectives/guard.h"

namespace ucc_safe {

// Ballots are allgathered on the group's CPU engine, inside a collective. After compare_devices()
// or run(), refusal() is the same on all ranks.
class EngineVote {
 public:
  struct Refusal {
    std::vector<int> ranks;
    std::string reason;  // "ranks 1 and 2: ..."
  };

  // Throws on any failure, and may hang. The CancelCheck throws once the result is no longer
  // wanted.
  using SelfTest = std::function<void(const CancelCheck&)>;

  EngineVote(Guard& guard, const GroupInfo& group_info, std::string engine);

  // The first non-empty reason, with all the ranks that gave it.
  static std::optional<Refusal> refusal_among(const GroupInfo& group_info,
                                              const std::vector<std::string>& reasons);

  // Refuses if any rank passes an `error`, or two ranks pass the same `identity`.
  Task compare_devices(std::uint64_t identity, const std::string& error);
  // Runs `test` on a pool thread. A slow test is not a refusal: at `timeout` the call fails.
  Task run(c10::Device device, const SelfTest& test, Seconds timeout);

  std::optional<Refusal> refusal() const;

 private:
  struct Ballot {
    // Only refusals of the highest kind are reported, since a timeout is the least specific.
    enum class Kind : std::uint8_t { Yes, Running, Overdue, TimedOut, No };

    void decline(Kind how, std::string_view why);

    std::uint64_t identity = 0;
    Kind kind = Kind::Yes;
    std::array<char, 247> text{};  // ends with a zero
  };

  static Ballot run_self_test(c10::Device device, const SelfTest& test,
                              const CancelCheck& cancel_check);
  Task vote();
  Ballot::Kind worst() const;
  std::vector<int> ranks_still_running() const;

  Guard& guard_;
  const GroupInfo& group_info_;
  const std::string engine_;
  Ballot own_;
  std::vector<Ballot> all_;
};

}  // namespace ucc_safe
