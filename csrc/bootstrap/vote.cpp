#include "bootstrap/vote.h"

#include "common/codec.h"
#include "common/text.h"

namespace ucc_safe {

struct Vote::Ballot {
  enum class Kind : std::uint8_t { Yes, WaitedInVain, No, Last = No };

  Kind kind = Kind::Yes;
  std::string text;  // the payload, or the reason

  void fields(auto& io) { io(kind, text); }
};

std::vector<std::string> Vote::cast(const Ballot& ballot) {
  std::vector<Ballot> ballots;
  for (const std::string& encoded : rendezvous_.allgather(encode(ballot))) {
    ballots.push_back(decode<Ballot>(encoded));
  }
  const Ballot& worst_kind = *std::ranges::max_element(ballots, {}, &Ballot::kind);
  if (worst_kind.kind == Ballot::Kind::Yes) {
    std::vector<std::string> payloads(ballots.size());
    std::ranges::transform(ballots, payloads.begin(), &Ballot::text);
    return payloads;
  }
  std::vector<int> members;
  std::vector<int> quoted;
  for (int member = 0; member < group_info().size(); ++member) {
    if (ballots[member].kind == worst_kind.kind) {
      members.push_back(member);
      if (ballots[member].text == worst_kind.text) {
        quoted.push_back(group_info().ranks[member]);
      }
    }
  }
  const std::size_t others = members.size() - quoted.size();
  throw Declined(members,
                 cat(name_ranks(quoted), ": ", worst_kind.text,
                     others > 0 ? cat(" (and ", others, " more declined)") : ""),
                 ballot.kind == worst_kind.kind ? ballot.text : "");
}

std::vector<std::string> Vote::exchange(const std::string& payload) {
  return cast({Ballot::Kind::Yes, payload});
}

bool Vote::any(bool own) { return contains(exchange(own ? "yes" : "no"), "yes"); }

void Vote::take_part(const std::function<void()>& steps) {
  try {
    steps();
  } catch (const Declined&) {
    throw;
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    const bool merely_waited = dynamic_cast<const SelfTestTimeout*>(&error) != nullptr;
    cast({merely_waited ? Ballot::Kind::WaitedInVain : Ballot::Kind::No,
          clip(first_line(error), 2 * kKiB)});
    throw std::logic_error("a vote passed over a member that declined");
  }
}

}  // namespace ucc_safe
