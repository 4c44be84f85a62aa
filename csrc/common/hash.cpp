#include "common/hash.h"

#include <unistd.h>

#include <array>
#include <bit>

#include "common/error.h"

namespace ucc_safe {
namespace {

using State = std::array<std::uint64_t, 4>;

void sip_rounds(State& v, int rounds) {
  for (; rounds > 0; --rounds) {
    v[0] += v[1];
    v[2] += v[3];
    v[1] = std::rotl(v[1], 13) ^ v[0];
    v[3] = std::rotl(v[3], 16) ^ v[2];
    v[0] = std::rotl(v[0], 32) + v[3];
    v[2] += v[1];
    v[1] = std::rotl(v[1], 17) ^ v[2];
    v[3] = std::rotl(v[3], 21) ^ v[0];
    v[2] = std::rotl(v[2], 32);
  }
}

void compress(State& v, std::uint64_t word) {
  v[3] ^= word;
  sip_rounds(v, 2);
  v[0] ^= word;
}

}  // namespace

std::uint64_t keyed_hash(Key key, std::string_view bytes) {
  State v = {key.low ^ 0x736f6d6570736575, key.high ^ 0x646f72616e646f6d,
             key.low ^ 0x6c7967656e657261, key.high ^ 0x7465646279746573};
  std::uint64_t last = std::uint64_t{bytes.size()} << 56;
  for (; bytes.size() >= sizeof last; bytes.remove_prefix(sizeof last)) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data(), sizeof word);
    compress(v, word);
  }
  copy_bytes(reinterpret_cast<std::byte*>(&last), bytes_in(bytes));
  compress(v, last);
  v[2] ^= 0xff;
  sip_rounds(v, 4);
  return v[0] ^ v[1] ^ v[2] ^ v[3];
}

std::uint64_t random_word() {
  std::uint64_t word = 0;
  check_system(getentropy(&word, sizeof word), "getentropy");
  return word;
}

}  // namespace ucc_safe
