#include "bootstrap/vote.h"

#include "common/codec.h"
#include "common/text.h"

namespace ucc_safe {

struct Vote::Ballot {
  enum class Kind : std::uint8_t { Yes, TimedOut, No, Last = No };

  Kind kind = Kind::Yes;
  std::string text;  // the payload, or the reason

  void fields(auto& io) { io(kind, text); }
};

std::vector<std::string> Vote::cast(const Ballot& ballot) {
  const auto ballots = transformed(rendezvous_.allgather(encode(ballot)), decode<Ballot>);
  const Ballot& worst = *std::ranges::max_element(ballots, {}, &Ballot::kind);
  if (worst.kind == Ballot::Kind::Yes) {
    return transformed(ballots, &Ballot::text);
  }
  std::vector<int> declined;
  std::vector<int> quoted;
  for (int rank = 0; rank < group_info().size(); ++rank) {
    if (ballots[rank].kind == worst.kind) {
      declined.push_back(rank);
      if (ballots[rank].text == worst.text) {
        quoted.push_back(group_info().ranks[rank]);
      }
    }
  }
  const std::size_t others = declined.size() - quoted.size();
  throw Declined(declined,
                 cat(name_ranks(quoted), ": ", worst.text,
                     others > 0 ? cat(" (and ", others, " more declined)") : ""),
                 ballot.kind == worst.kind ? ballot.text : "");
}

std::vector<std::string> Vote::exchange(const std::string& payload) {
  return cast({Ballot::Kind::Yes, payload});
}

bool Vote::any(bool own) { return contains(exchange(own ? "yes" : "no"), "yes"); }

void Vote::run(const std::function<void()>& steps) {
  try {
    steps();
  } catch (const Declined&) {
    throw;
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    const bool timed_out = dynamic_cast<const SetupTimeout*>(&error) != nullptr;
    cast(
        {timed_out ? Ballot::Kind::TimedOut : Ballot::Kind::No, clip(first_line(error), 2 * kKiB)});
    throw std::logic_error("a vote passed over a member that declined");
  }
}

}  // namespace ucc_safe
