#include "bootstrap/store_envelope.h"

#include "common/codec.h"
#include "common/hash.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

// Covers all that ranks exchange: records, monitor frames, fingerprints and shared memory.
constexpr std::uint32_t kProtocolVersion = 2;

struct Envelope {
  std::uint32_t version = 0;
  std::uint64_t checksum = 0;
  std::string contents;
  void fields(auto& io) { io(version, checksum, contents); }

  std::uint64_t due_checksum() const { return keyed_hash({version, 0}, contents); }
};

}  // namespace

std::string encode_envelope(const StoreEnvelope& record) {
  Envelope envelope{kProtocolVersion, 0, encode(record)};
  envelope.checksum = envelope.due_checksum();
  return encode(envelope);
}

StoreEnvelope decode_envelope(std::string_view bytes) {
  if (bytes.size() > StoreEnvelope::kMaxBytes) {
    throw Malformed("it is too long");
  }
  const auto envelope = decode<Envelope>(bytes);
  if (envelope.checksum != envelope.due_checksum()) {
    throw Malformed("its checksum is wrong");
  }
  if (envelope.version != kProtocolVersion) {
    throw Malformed(cat("it comes from another release of ucc_safe, with protocol ",
                        envelope.version, " and not ", kProtocolVersion));
  }
  return decode<StoreEnvelope>(envelope.contents);
}

}  // namespace ucc_safe
