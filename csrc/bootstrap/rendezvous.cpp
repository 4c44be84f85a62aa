#include "bootstrap/rendezvous.h"

#include <utility>

#include "common/address.h"
#include "common/codec.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

// After the first round all ranks have arrived, and a short group timeout must not expire before an
// engine has had time to fail.
constexpr Seconds kMinRoundTimeout = 20s;
// In a larger group, only rank 0 reads every key to find out who is late.
constexpr int kMaxRanksThatAllSearch = 64;

}  // namespace

Rendezvous::Rendezvous(StoreClient& store_client, const std::string& payload,
                       std::string relay_address)
    : store_client_(store_client),
      handshake_(handshake(store_client, payload)),
      relay_address_(std::move(relay_address)) {}

std::vector<std::string> Rendezvous::expand(RoundReply reply, const PayloadReader& read) {
  std::string table;
  if (reply.relayed.bytes > 0) {
    table = reply.payloads.empty() ? relay().fetch(reply.relayed) : encode(reply.payloads);
    reply.payloads = decode<std::vector<std::string>>(table);
  }
  reply.payloads.resize(group_info().size(), std::string(reply.payloads.at(0)));
  read(reply.payloads);
  if (!table.empty()) {
    relay().pass_on(table, relay_address_);
  }
  return std::move(reply.payloads);
}

std::vector<std::string> Rendezvous::allgather(const std::string& payload, Seconds limit) {
  if (limit == kForever) {
    limit = round_ == 0 ? store_client_.timeout()
                        : std::max<Seconds>(store_client_.timeout(),
                                            kMinRoundTimeout + 20ms * group_info().size());
  }
  ++round_;
  round_open_ = true;
  RoundReply gathered;
  if (group_info().rank == 0) {
    gathered = gather(payload, limit);
    write(kAll, shorten(gathered, relay()));
  } else {
    write(group_info().rank, {false, {}, {payload}});
    gathered = await_gathered(limit);
  }
  if (gathered.failed) {
    finished_ = true;
    await_readers(500ms);
    throw Error(gathered.failure);
  }
  return expand(std::move(gathered), [](const auto&) {});
}

void Rendezvous::write(int rank, const RoundReply& reply) {
  handshake_.keys.push_back(round_key(nonce(), round_, rank));
  store_client_.put(handshake_.keys.back(), nonce(), round_, encode(reply));
  round_open_ = false;
}

std::optional<RoundReply> Rendezvous::read(int rank) {
  const auto bytes = store_client_.peek(round_key(nonce(), round_, rank));
  if (!bytes) {
    return std::nullopt;
  }
  const int writer = rank == kAll ? 0 : rank;
  try {
    const StoreEnvelope envelope = decode_envelope(*bytes);
    if (envelope.nonce != nonce()) {
      return std::nullopt;  // stale; the current value may still appear
    }
    auto reply = decode<RoundReply>(envelope.payload);
    const bool is_whole =
        rank == kAll ? reply.has_payloads_of(group_info().size()) : reply.payloads.size() == 1;
    if (envelope.round != round_ || envelope.rank != writer ||
        envelope.size != group_info().size() || (!reply.failed && !is_whole)) {
      throw Malformed("it belongs to another round or rank");
    }
    return reply;
  } catch (const Malformed& error) {
    throw Error(store_client_.damaged_record(writer, error));
  }
}

RoundReply Rendezvous::gather(const std::string& own_payload, Seconds limit) {
  RoundReply all{false, {}, {own_payload}};
  const auto complete = [&] {
    while (!all.failed && std::ssize(all.payloads) < group_info().size()) {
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
  return store_client_.wait_until(complete, limit) ? all
                                                   : RoundReply{true, timeout_failure(limit), {}};
}

RoundReply Rendezvous::await_gathered(Seconds limit) {
  std::optional<RoundReply> all;
  if (group_info().size() > kMaxRanksThatAllSearch) {
    limit += 2s + 1ms * group_info().size();  // for rank 0 to search
  }
  store_client_.wait_until([&] { return (all = read(kAll)).has_value(); }, limit);
  if (!all) {
    throw Error(timeout_failure(limit));
  }
  return *std::move(all);
}

Failure Rendezvous::timeout_failure(Seconds limit) {
  std::vector<int> missing;
  const bool searches = group_info().rank == 0 || group_info().size() <= kMaxRanksThatAllSearch;
  for (int rank = 1; searches && rank < group_info().size(); ++rank) {
    if (const auto reply = read(rank); !reply) {
      missing.push_back(group_info().ranks[rank]);
    } else if (reply->failed) {
      return reply->failure;
    }
  }
  if (missing.empty()) {
    missing.push_back(group_info().ranks[0]);
  }
  return store_client_.failure(missing, cat(name_ranks(missing),
                                            " arrived, and then did not answer "
                                            "within the timeout of ",
                                            limit.count(), " s"));
}

void Rendezvous::await_readers(Seconds limit, const CancelCheck& cancel_check) {
  const std::string counter = attempt_key(nonce(), "done");
  store_client_.best_effort([&] {
    if (group_info().rank != 0) {
      store_client_.add(counter, 1);
    } else if (store_client_.wait_until(
                   [&] {
                     cancel_check();
                     return store_client_.add(counter, 0) + 1 >= group_info().size();
                   },
                   limit)) {
      handshake_.keys.push_back(counter);
      store_client_.erase(std::move(handshake_.keys));
    }
  });
}

void Rendezvous::finish() {
  finished_ = true;
  if (group_info().rank != 0) {
    store_client_.best_effort([&] { store_client_.erase(std::move(handshake_.keys)); });
  }
  // Pass a copy, because best_effort() replaces the original.
  await_readers(500ms + 20ms * group_info().size(), CancelCheck(store_client_.cancel_check()));
}

void Rendezvous::abandon(const Failure& failure) {
  if (std::exchange(finished_, true)) {
    return;
  }
  round_ += round_open_ ? 0 : 1;
  store_client_.best_effort(
      [&] { write(group_info().rank == 0 ? kAll : group_info().rank, {true, failure, {}}); });
  await_readers(300ms);
}

std::vector<std::vector<std::string>> allgather_all(std::shared_ptr<Store> store, int rank,
                                                    int size,
                                                    const std::vector<std::string>& payloads,
                                                    Seconds timeout, CancelCheck cancel_check) {
  if (rank < 0 || rank >= size) {
    throw std::invalid_argument(cat("rank ", rank, " is out of range for a group of ", size));
  }
  StoreClient store_client(std::move(store), {"allgather", rank, indices(size)}, timeout,
                           std::move(cancel_check));
  Rendezvous rendezvous(store_client, payloads.at(0), kLoopback);
  std::vector<std::vector<std::string>> rounds;
  try {
    rendezvous.read_first_payloads([&](const auto& first) { rounds.push_back(first); });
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
