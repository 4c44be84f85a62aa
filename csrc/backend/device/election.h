// How the members of a group agree whether an engine may serve their devices.
#pragma once

#include <c10/core/Device.h>

#include "core/collectives.h"

namespace ucc_safe {

// The ballots travel on the group's CPU engine, inside a collective. After each step, all members
// have the same refusal or none.
class Election {
 public:
  struct Refusal {
    std::vector<int> ranks;
    std::string reason;  // "ranks 1 and 2: ..."
  };

  // It may block for ever, and throws if anything is wrong. The Watch ends it once nobody waits.
  using Trial = std::function<void(const Watch&)>;

  Election(Collectives& collectives, const Party& party);

  // Of the members whose reason is not empty, those with the same as the first.
  static std::optional<Refusal> refusal_among(const Party& party,
                                              const std::vector<std::string>& reasons);

  // Refuses if a member has `trouble`, or two have one `identity`.
  Task compare_devices(std::uint64_t identity, const std::string& trouble);
  // On a thread of its own, with a stream of its own.
  Task hold_trial(c10::Device device, const Trial& trial);

  const std::optional<Refusal>& refusal() const { return refusal_; }

 private:
  struct Ballot {
    // A member that merely waited in vain is quoted only if nobody knows better.
    enum class Kind : std::uint8_t { Yes, WaitedInVain, No };

    void decline(Kind how, std::string_view why);

    std::uint64_t identity = 0;
    Kind kind = Kind::Yes;
    std::array<char, 247> text{};
  };

  Task vote();
  void count();

  Collectives& collectives_;
  const Party& party_;
  Ballot own_;
  std::vector<Ballot> all_;
  std::optional<Refusal> refusal_;
};

}  // namespace ucc_safe
