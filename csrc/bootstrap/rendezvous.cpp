#include "bootstrap/rendezvous.h"

#include <numeric>
#include <utility>

#include "common/codec.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

// All members have arrived by now, so a short timeout must not cut into an engine's time to fail.
constexpr Seconds kLeastRoundTime = 20s;

}  // namespace

Rendezvous::Rendezvous(Meeting& meeting, const std::string& payload)
    : meeting_(meeting), roll_(call_roll(meeting, payload)) {}

std::vector<std::string> Rendezvous::allgather(const std::string& payload, Seconds limit) {
  if (limit == kForever) {
    limit = round_ == 0
                ? meeting_.timeout()
                : std::max<Seconds>(meeting_.timeout(), kLeastRoundTime + 20ms * party().size());
  }
  ++round_;
  round_open_ = true;
  Contribution gathered;
  if (party().rank == 0) {
    gathered = gather(payload, limit);
    write(kAll, gathered);
  } else {
    write(party().rank, {false, {}, {payload}});
    gathered = await_gathered(limit);
  }
  if (gathered.failed) {
    over_ = true;
    await_readers(500ms);
    throw Error(gathered.failure);
  }
  return std::move(gathered.payloads);
}

void Rendezvous::write(int rank, const Contribution& contribution) {
  roll_.keys.push_back(round_key(nonce(), round_, rank));
  meeting_.put(roll_.keys.back(), {nonce(), round_, rank, party().size(), encode(contribution)});
  round_open_ = false;
}

std::optional<Contribution> Rendezvous::read(int rank) {
  const auto bytes = meeting_.peek(round_key(nonce(), round_, rank));
  if (!bytes) {
    return std::nullopt;
  }
  try {
    const Record record = unseal(*bytes);
    if (record.nonce != nonce()) {
      return std::nullopt;  // stale, and the true value may yet show
    }
    auto contribution = decode<Contribution>(record.payload);
    const std::size_t due = rank == kAll ? party().ranks.size() : 1;
    if (record.round != round_ || record.rank != rank || record.size != party().size() ||
        (!contribution.failed && contribution.payloads.size() != due)) {
      throw Malformed("it belongs to another round or rank");
    }
    return contribution;
  } catch (const Malformed& flaw) {
    const int writer = party().ranks[std::max(rank, 0)];
    throw Error(
        meeting_.failure({writer}, cat("the store gave rank ", party().own_global_rank(),
                                       " a damaged record of rank ", writer, ": ", flaw.what())));
  }
}

Contribution Rendezvous::gather(const std::string& own_payload, Seconds limit) {
  Contribution all{false, {}, {own_payload}};
  const auto complete = [&] {
    while (!all.failed && std::ssize(all.payloads) < party().size()) {
      auto next = read(static_cast<int>(all.payloads.size()));
      if (!next) {
        return false;
      }
      if (next->failed) {
        all = std::move(*next);
      } else {
        all.payloads.push_back(std::move(next->payloads[0]));
      }
    }
    return true;
  };
  return meeting_.wait_until(complete, limit) ? all
                                              : Contribution{true, explain_silence(limit), {}};
}

Contribution Rendezvous::await_gathered(Seconds limit) {
  std::optional<Contribution> all;
  meeting_.wait_until([&] { return (all = read(kAll)).has_value(); }, limit);
  if (!all) {
    throw Error(explain_silence(limit));
  }
  return *std::move(all);
}

Failure Rendezvous::explain_silence(Seconds limit) {
  std::vector<int> silent;
  for (int rank = 1; rank < party().size(); ++rank) {
    if (const auto contribution = read(rank); !contribution) {
      silent.push_back(party().ranks[rank]);
    } else if (contribution->failed) {
      return contribution->failure;
    }
  }
  if (silent.empty()) {
    silent.push_back(party().ranks[0]);
  }
  return meeting_.failure(silent, cat(name_ranks(silent),
                                      " arrived, and then did not answer "
                                      "within the timeout of ",
                                      limit.count(), " s"));
}

void Rendezvous::await_readers(Seconds limit, const Watch& watch) {
  const std::string counter = cat(hex(nonce()), "/done");
  meeting_.try_briefly([&] {
    if (party().rank != 0) {
      meeting_.add(counter, 1);
    } else if (meeting_.wait_until(
                   [&] {
                     watch();
                     return meeting_.add(counter, 0) + 1 >= party().size();
                   },
                   limit)) {
      roll_.keys.push_back(counter);
      meeting_.erase(std::move(roll_.keys));
    }
  });
}

void Rendezvous::finish() {
  over_ = true;
  if (party().rank != 0) {
    meeting_.try_briefly([&] { meeting_.erase(std::move(roll_.keys)); });
  }
  await_readers(500ms + 20ms * party().size(), Watch(meeting_.watch()));
}

void Rendezvous::abandon(const Failure& failure) {
  if (std::exchange(over_, true)) {
    return;
  }
  round_ += round_open_ ? 0 : 1;
  meeting_.try_briefly(
      [&] { write(party().rank == 0 ? kAll : party().rank, {true, failure, {}}); });
  await_readers(300ms);
}

std::vector<std::vector<std::string>> allgather_all(std::shared_ptr<Store> store, int rank,
                                                    int size,
                                                    const std::vector<std::string>& payloads,
                                                    Seconds timeout, Watch watch) {
  if (rank < 0 || rank >= size) {
    throw std::invalid_argument(cat("rank ", rank, " is out of range for a group of ", size));
  }
  Party party{"allgather", rank, std::vector<int>(size)};
  std::iota(party.ranks.begin(), party.ranks.end(), 0);
  Meeting meeting(std::move(store), std::move(party), timeout, std::move(watch));
  Rendezvous rendezvous(meeting, payloads.at(0));
  std::vector<std::vector<std::string>> rounds{rendezvous.first_payloads()};
  try {
    while (rounds.size() < payloads.size()) {
      rounds.push_back(rendezvous.allgather(payloads[rounds.size()], timeout));
    }
  } catch (const Error& error) {
    rendezvous.abandon(error.failure());
    throw;
  }
  rendezvous.finish();
  return rounds;
}

}  // namespace ucc_safe
