#include "engines/gloo/checksummed_store.h"

#include <thread>

#include "bootstrap/store_envelope.h"
#include "common/clock.h"
#include "common/codec.h"
#include "common/hash.h"
#include "common/text.h"

namespace ucc_safe {

SealedStore::SealedStore(std::shared_ptr<ucc_safe::Store> store, std::uint64_t nonce,
                         const std::string& owner)
    : nonce_(nonce), prefix_(cat(hex(nonce), "/", owner, "/")), store_(std::move(store)) {}

std::vector<std::string> SealedStore::close() {
  const std::scoped_lock lock(mutex_);
  store_.reset();
  return std::exchange(written_, {});
}

std::shared_ptr<ucc_safe::Store> SealedStore::store() {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK_WITH(DistStoreError, store_ != nullptr, "ucc_safe has given this engine up");
  return store_;
}

void SealedStore::set(const std::string& key, const std::vector<std::uint8_t>& value) {
  store()->put(prefix_ + key,
               seal({nonce_ ^ checksum(key), 0, 0, 0, {value.begin(), value.end()}}));
  const std::scoped_lock lock(mutex_);
  written_.push_back(prefix_ + key);
}

std::vector<std::uint8_t> SealedStore::get(const std::string& key) {
  for (Stopwatch waited;;
       std::this_thread::sleep_for(std::min<Seconds>(100us + waited.elapsed() / 8, 20ms))) {
    if (const auto bytes = store()->peek(prefix_ + key)) {
      if (const Record record = unseal(*bytes); record.nonce == (nonce_ ^ checksum(key))) {
        return {record.payload.begin(), record.payload.end()};
      }
    }
  }
}

std::int64_t SealedStore::add(const std::string& key, std::int64_t amount) {
  return store()->add(prefix_ + key, amount);
}

bool SealedStore::check(const std::vector<std::string>& keys) {
  return std::ranges::all_of(
      keys, [&](const std::string& key) { return store()->peek(prefix_ + key).has_value(); });
}

void SealedStore::wait(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    get(key);
  }
}

// The deadline is that of whoever closes the store.
void SealedStore::wait(const std::vector<std::string>& keys,
                       const std::chrono::milliseconds& /*timeout*/) {
  wait(keys);
}

bool SealedStore::deleteKey(const std::string& key) {
  store()->erase(prefix_ + key);
  return true;
}

std::int64_t SealedStore::getNumKeys() {
  const std::scoped_lock lock(mutex_);
  return std::ssize(written_);
}

c10::intrusive_ptr<c10d::Store> SealedStore::clone() {
  return c10::intrusive_ptr<SealedStore>::unsafe_reclaim_from_nonowning(this);
}

}  // namespace ucc_safe
