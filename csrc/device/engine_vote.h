// How the members of a group agree whether an engine may serve their devices.
#pragma once

#include <c10/core/Device.h>

#include "collectives/guard.h"

namespace ucc_safe {

// The ballots travel on the group's CPU engine, inside a collective. After each step, all members
// have the same refusal or none.
class EngineVote {
 public:
  struct Refusal {
    std::vector<int> ranks;
    std::string reason;  // "ranks 1 and 2: ..."
  };

  // It may block for ever, and throws if anything is wrong. The CancelCheck ends it once nobody
  // waits.
  using SelfTest = std::function<void(const CancelCheck&)>;

  EngineVote(Guard& guard, const GroupInfo& group_info, std::string engine);

  // Of the members whose reason is not empty, those with the same as the first.
  static std::optional<Refusal> refusal_among(const GroupInfo& group_info,
                                              const std::vector<std::string>& reasons);

  // Refuses if a member has `trouble`, or two have one `identity`.
  Task compare_devices(std::uint64_t identity, const std::string& trouble);
  // Runs it on a thread of its own. Slowness is no reason to refuse: at `timeout` the call fails.
  Task run(c10::Device device, const SelfTest& test, Seconds timeout);

  const std::optional<Refusal>& refusal() const { return refusal_; }

 private:
  struct Ballot {
    // Of the refusals, only those of the highest kind are quoted: a timeout says least.
    enum class Kind : std::uint8_t { Yes, Running, Overdue, TimedOut, No };

    void decline(Kind how, std::string_view why);

    std::uint64_t identity = 0;
    Kind kind = Kind::Yes;
    std::array<char, 247> text{};
  };

  static Ballot ballot_after(c10::Device device, const SelfTest& test,
                             const CancelCheck& cancel_check);
  Task vote();
  Ballot::Kind worst() const;
  std::vector<int> ranks_still_running() const;
  void count();

  Guard& guard_;
  const GroupInfo& group_info_;
  const std::string engine_;
  Ballot own_;
  std::vector<Ballot> all_;
  std::optional<Refusal> refusal_;
};

}  // namespace ucc_safe
