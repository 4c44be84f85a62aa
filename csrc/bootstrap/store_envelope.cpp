#include "bootstrap/store_envelope.h"

#include "common/codec.h"
#include "common/hash.h"

namespace ucc_safe {
namespace {

// Covers everything that ranks exchange: store values, detector frames, fingerprints and shared
// memory.
constexpr std::uint32_t kProtocolVersion = 4;

struct Checksummed {
  std::uint32_t version = 0;
  std::uint64_t checksum = 0;
  std::string contents;
  void fields(auto& io) { io(version, checksum, contents); }

  std::uint64_t expected_checksum() const { return keyed_hash({version, 0}, contents); }
};

}  // namespace

std::string encode_envelope(const StoreEnvelope& envelope) {
  Checksummed checksummed{kProtocolVersion, 0, encode(envelope)};
  checksummed.checksum = checksummed.expected_checksum();
  return encode(checksummed);
}

StoreEnvelope decode_envelope(std::string_view bytes) {
  if (bytes.size() > StoreEnvelope::kMaxBytes) {
    throw Malformed("it is too long");
  }
  const auto checksummed = decode<Checksummed>(bytes);
  if (checksummed.checksum != checksummed.expected_checksum()) {
    throw Malformed("its checksum is wrong");
  }
  if (checksummed.version != kProtocolVersion) {
    throw Malformed(cat("it comes from another release of ucc_safe, with protocol ",
                        checksummed.version, " and not ", kProtocolVersion));
  }
  return decode<StoreEnvelope>(checksummed.contents);
}

}  // namespace ucc_safe
