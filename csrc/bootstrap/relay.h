// Spreads a large table from rank 0 down a tree of TCP connections. If every rank read it from the
// store, the store's traffic would grow with the square of the ranks.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/store_client.h"

namespace ucc_safe {

// Stands for a table in the store's reply to a round.
struct TableDigest {
  std::uint64_t bytes = 0;  // 0 if the table is in the reply itself
  std::uint64_t checksum = 0;

  void fields(auto& io) { io(bytes, checksum); }
};

// Moves the table of one round. The store holds a copy, for a rank whose parent does not answer.
// Not thread-safe.
class Relay {
 public:
  // Adds the keys that it writes to `keys`.
  Relay(StoreClient& store_client, std::uint64_t nonce, std::uint32_t round,
        std::vector<std::string>& keys)
      : store_client_(store_client), nonce_(nonce), round_(round), keys_(keys) {}

  bool is_worthwhile(std::size_t table_bytes) const;

  TableDigest store(std::string_view table);     // on rank 0
  std::string fetch(const TableDigest& digest);  // on the others; throws a BootstrapError
  // Listens on `address` ("" for all) until this rank's children have the table, or stop asking.
  void pass_on(std::string_view table, const std::string& address);

 private:
  std::string fetch_from_parent(std::size_t bytes);
  std::string fetch_from_store(std::size_t bytes);
  void put(const std::string& key, std::string payload);

  StoreClient& store_client_;
  const GroupInfo& group_info_ = store_client_.group_info();
  const std::uint64_t nonce_;
  const std::uint32_t round_;
  std::vector<std::string>& keys_;
};

}  // namespace ucc_safe
