// libFuzzer targets for the C++ parsers. TARGET in the environment picks one.
#include <sys/socket.h>
#include <unistd.h>

#include "../native/check.h"
#include "bootstrap/network.h"
#include "bootstrap/probe.h"
#include "common/codec.h"
#include "common/settings.h"
#include "membership/membership_view.h"

namespace ucc_safe {
namespace {

template <typename T>
void decode_or_refuse(std::string_view bytes) {
  try {
    const std::string again = encode(decode<T>(bytes));
    CHECK(again.size() == bytes.size() && encode(decode<T>(again)) == again);
  } catch (const Malformed&) {
  }
}

void fuzz_records(const std::string& bytes) {
  try {
    CHECK(encode_envelope(decode_envelope(bytes)) == bytes);
  } catch (const Malformed&) {
  }
  // What lies behind a checksum, which a fuzzer cannot guess.
  CHECK(decode_envelope(encode_envelope({1, 2, 3, 4, bytes})).payload == bytes);
  decode_or_refuse<StoreEnvelope>(bytes);
  decode_or_refuse<RoundReply>(bytes);
  decode_or_refuse<ProcessInfo>(bytes);
  decode_or_refuse<std::vector<Probe>>(bytes);
}

void fuzz_settings(const std::string& bytes) {
  static const Settings defaults = parse_settings([](const char*) { return ""; });
  for (const Settings::Row& row : defaults.rows) {
    try {
      const Settings settings =
          parse_settings([&](const char* name) { return name == row.name ? bytes : ""; });
      CHECK(!settings.engines.empty() && settings.peer_timeout > 0s && settings.stall_warning > 0s);
    } catch (const std::invalid_argument& error) {
      CHECK(std::string_view(error.what()).starts_with(row.name));
    }
  }
}

void fuzz_frames(const std::string& bytes) {
  constexpr Key kToken{1, 2};

  // From a stranger: raw bytes, which must never earn trust.
  std::array<int, 2> ends{};
  CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  Link accepted({kToken, 0, 4}, UniqueFd([&] { return ends[0]; }));
  std::ignore = write(ends[1], bytes.data(), bytes.size());
  CHECK(!accepted.receive() && !accepted.trusted());
  close(ends[1]);

  // From a member: as a frame and as a notice. The detector hangs up when it has read both.
  Listener listener;
  const Endpoint endpoint{"127.0.0.1", listener.port()};
  MembershipView view(std::move(listener), {kToken, 0, 4}, {});
  view.add_group(0);
  Link member({kToken, 1, 4}, 0, endpoint, Link::Purpose::Heartbeat);
  const auto pump_until = [&](auto done) {
    while (!done() && !member.closed()) {
      pollfd wanted = member.wanted();
      poll(&wanted, 1, 100);
      while (member.receive()) {
      }
    }
  };
  pump_until([&] { return member.established(); });
  member.send(encode(Frame{Frame::Kind::Notice, 2, 1, bytes}));
  member.send(bytes);
  member.finish_sending();
  pump_until([] { return false; });
}

}  // namespace
}  // namespace ucc_safe

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace ucc_safe;
  static const auto fuzz = std::map<std::string, void (*)(const std::string&)>{
      {"records", fuzz_records},
      {"settings", fuzz_settings},
      {"frames", fuzz_frames}}.at(environment("TARGET"));
  fuzz({data, size});
  return 0;
}
