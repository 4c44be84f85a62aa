#include "common/error.h"

#include <cerrno>
#include <system_error>

#include "common/text.h"

namespace ucc_safe {

std::string_view error_name(Failure::Kind kind) {
  switch (kind) {
    case Failure::Kind::Bootstrap: return "BootstrapError";
    case Failure::Kind::Peer: return "PeerError";
    case Failure::Kind::Mismatch: return "MismatchError";
    case Failure::Kind::Timeout: return "CollectiveTimeoutError";
    case Failure::Kind::Aborted: return "AbortedError";
    case Failure::Kind::Other: break;
  }
  return "Error";
}

std::string name_ranks(std::vector<int> ranks) {
  ranks = sorted_unique(std::move(ranks));
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (i > 0) {
      text += i + 1 == ranks.size() ? " and " : ", ";
    }
    text += std::to_string(ranks[i]);
  }
  return text;
}

int check_system(int result, const char* call) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), call);
  }
  return result;
}

std::string first_line(const std::exception& error) {
  const std::string_view what = error.what();
  return std::string(what.substr(0, what.find('\n')));
}

Failure failure_on(int rank, const std::exception& error) {
  if (const auto* diagnosed = dynamic_cast<const Error*>(&error)) {
    return diagnosed->failure();
  }
  return {Failure::Kind::Other, {rank}, cat("it failed on rank ", rank, ": ", first_line(error))};
}

std::string system_message(int error_number) {
  return lower(std::generic_category().message(error_number));
}

}  // namespace ucc_safe
