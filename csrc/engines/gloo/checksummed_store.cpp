#include "engines/gloo/checksummed_store.h"

#include <thread>

#include "bootstrap/store_envelope.h"
#include "common/clock.h"
#include "common/codec.h"
#include "common/hash.h"
#include "common/text.h"

namespace ucc_safe {

ChecksummedStore::ChecksummedStore(std::shared_ptr<ucc_safe::Store> store, std::uint64_t nonce,
                                   const std::string& owner)
    : nonce_(nonce), prefix_(cat(hex(nonce), "/", owner, "/")), store_(std::move(store)) {}

std::vector<std::string> ChecksummedStore::close() {
  const std::scoped_lock lock(mutex_);
  store_.reset();
  return std::exchange(written_, {});
}

std::shared_ptr<ucc_safe::Store> ChecksummedStore::store() {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK_WITH(DistStoreError, store_ != nullptr, "ucc_safe has given this engine up");
  return store_;
}

void ChecksummedStore::set(const std::string& key, const std::vector<std::uint8_t>& value) {
  store()->put(prefix_ + key,
               encode_envelope({nonce_ ^ checksum(key), 0, 0, 0, {value.begin(), value.end()}}));
  const std::scoped_lock lock(mutex_);
  written_.push_back(prefix_ + key);
}

std::vector<std::uint8_t> ChecksummedStore::get(const std::string& key) {
  for (Stopwatch waited;;
       std::this_thread::sleep_for(std::min<Seconds>(100us + waited.elapsed() / 8, 20ms))) {
    if (const auto bytes = store()->peek(prefix_ + key)) {
      if (const StoreEnvelope envelope = decode_envelope(*bytes);
          envelope.nonce == (nonce_ ^ checksum(key))) {
        return {envelope.payload.begin(), envelope.payload.end()};
      }
    }
  }
}

std::int64_t ChecksummedStore::add(const std::string& key, std::int64_t amount) {
  return store()->add(prefix_ + key, amount);
}

bool ChecksummedStore::check(const std::vector<std::string>& keys) {
  return std::ranges::all_of(
      keys, [&](const std::string& key) { return store()->peek(prefix_ + key).has_value(); });
}

void ChecksummedStore::wait(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    get(key);
  }
}

// The timeout is ignored: the owner closes the store when its own deadline passes.
void ChecksummedStore::wait(const std::vector<std::string>& keys,
                            const std::chrono::milliseconds& /*timeout*/) {
  wait(keys);
}

bool ChecksummedStore::deleteKey(const std::string& key) {
  store()->erase(prefix_ + key);
  return true;
}

std::int64_t ChecksummedStore::getNumKeys() {
  const std::scoped_lock lock(mutex_);
  return std::ssize(written_);
}

c10::intrusive_ptr<c10d::Store> ChecksummedStore::clone() {
  return c10::intrusive_ptr<ChecksummedStore>::unsafe_reclaim_from_nonowning(this);
}

}  // namespace ucc_safe
