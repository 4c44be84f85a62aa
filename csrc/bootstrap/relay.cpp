#include "bootstrap/relay.h"

#include "bootstrap/host.h"
#include "common/codec.h"
#include "common/log.h"
#include "membership/link.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kMaxStoreTraffic = 1 * kMiB;   // for one table
constexpr std::size_t kPartBytes = Link::kMaxFrame;  // TCPStore refuses values over 8 MiB, too
constexpr int kChildren = 8;
constexpr Seconds kMaxSilence = 2s;

int parent_of(int rank) { return (rank - 1) / kChildren; }
int depth_of(int rank) { return rank == 0 ? 0 : 1 + depth_of(parent_of(rank)); }

std::string verified(const TableDigest& digest, std::string table) {
  if (checksum(table) != digest.checksum) {
    throw Malformed("its checksum is wrong");
  }
  return table;
}

void await_traffic(const std::vector<Link>& links, int listener = -1) {
  std::vector<pollfd> watched{{listener, POLLIN, 0}};
  std::ranges::transform(links, std::back_inserter(watched), &Link::wanted);
  poll(watched.data(), watched.size(), 20);
}

std::vector<Endpoint> endpoints_of(const std::string& address, std::uint16_t port) {
  if (!address.empty()) {
    return {{address, port}};
  }
  std::vector<Endpoint> endpoints;
  for (const Interface& interface : this_host().interfaces) {
    if (!interface.loopback) {
      endpoints.push_back({interface.address, port});
    }
  }
  return endpoints;
}

}  // namespace

bool Relay::is_worthwhile(std::size_t table_bytes) const {
  return table_bytes * group_info_.size() > kMaxStoreTraffic;
}

void Relay::put(const std::string& key, std::string payload) {
  keys_.push_back(key);
  store_client_.put(key, nonce_, round_, std::move(payload));
}

TableDigest Relay::store(std::string_view table) {
  for (std::size_t offset = 0; offset < table.size(); offset += kPartBytes) {
    put(attempt_key(nonce_, round_, "/table/", offset),
        std::string(table.substr(offset, kPartBytes)));
  }
  return {table.size(), checksum(table)};
}

std::string Relay::fetch(const TableDigest& digest) {
  try {
    return verified(digest, fetch_from_parent(digest.bytes));
  } catch (const Malformed& error) {
    log(Level::Debug, cat("a table was not relayed: ", error.what()));
  }
  try {
    return verified(digest, fetch_from_store(digest.bytes));
  } catch (const Malformed& error) {
    throw Error(store_client_.damaged_record(0, error));
  }
}

std::string Relay::fetch_from_store(std::size_t bytes) {
  std::string table;
  for (std::size_t offset = 0; offset < bytes; offset += kPartBytes) {
    const auto part = store_client_.peek(attempt_key(nonce_, round_, "/table/", offset));
    table += decode_envelope(part.value_or("")).payload;
  }
  return table;
}

// The child asks for each part by its offset, and ends by asking for the table's size.
std::string Relay::fetch_from_parent(std::size_t bytes) {
  const int parent = parent_of(group_info_.rank);
  const std::string key = attempt_key(nonce_, round_, "/relay/", parent);
  std::optional<std::string> announced;
  // Deeper ranks wait longer, so that only a silent rank's own children turn to the store.
  store_client_.wait_until([&] { return (announced = store_client_.peek(key)).has_value(); },
                           2 * kMaxSilence * depth_of(group_info_.rank));
  const Credentials credentials{{nonce_, round_}, group_info_.rank, group_info_.size()};
  std::vector<Link> links;
  for (const Endpoint& endpoint :
       decode<std::vector<Endpoint>>(decode_envelope(announced.value_or("")).payload)) {
    links.emplace_back(credentials, parent, endpoint, Link::Purpose::Probe);
  }

  std::string table;
  bool has_asked = false;  // on the first address to answer
  for (Stopwatch silence; table.size() < bytes && silence.elapsed() < kMaxSilence &&
                          !std::ranges::all_of(links, &Link::closed);
       store_client_.cancel_check()()) {
    await_traffic(links);
    for (Link& link : links) {
      const auto part = link.receive();
      if (part || (!has_asked && link.trusted())) {
        has_asked = true;
        table += part.value_or("");
        link.send(encode(table.size()));
        silence = {};
      }
    }
  }
  return table;
}

void Relay::pass_on(std::string_view table, const std::string& address) {
  int waiting = std::min(group_info_.size() - 1 - group_info_.rank * kChildren, kChildren);
  if (waiting <= 0) {
    return;
  }
  const Listener listener(address);
  put(attempt_key(nonce_, round_, "/relay/", group_info_.rank),
      encode(endpoints_of(address, listener.port())));
  const Credentials credentials{{nonce_, round_}, group_info_.rank, group_info_.size()};
  std::vector<Link> links;
  for (Stopwatch silence; waiting > 0 && silence.elapsed() < kMaxSilence;
       store_client_.cancel_check()()) {
    await_traffic(links, listener.fd());
    while (UniqueFd socket = listener.accept()) {
      links.emplace_back(credentials, std::move(socket));
    }
    for (Link& link : links) {
      if (const auto request = link.receive()) {
        const std::size_t offset = std::min(decode<std::size_t>(*request), table.size());
        link.send(table.substr(offset, kPartBytes));
        waiting -= offset == table.size() ? 1 : 0;
        silence = {};
      }
    }
  }
}

}  // namespace ucc_safe
