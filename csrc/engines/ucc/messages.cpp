#include "engines/ucc/messages.h"

#include "common/text.h"

namespace ucc_safe::ucc {
namespace {

constexpr int kLinkTestTag = Step::kTags;

std::uint64_t word_of(int rank) { return mix(0, rank) | 1; }

ucc_coll_args_t message(int from, int to, int tag, ConstBytes bytes) {
  ucc_coll_args_t args{};
  args.mask = UCC_COLL_ARGS_FIELD_ACTIVE_SET | UCC_COLL_ARGS_FIELD_TAG;
  args.coll_type = UCC_COLL_TYPE_BCAST;
  args.src.info = {const_cast<std::byte*>(bytes.data()), bytes.size(), UCC_DT_UINT8,
                   UCC_MEMORY_TYPE_HOST};
  args.root = args.active_set.start = from;
  args.active_set.stride = to - from;
  args.active_set.size = 2;
  args.tag = static_cast<ucc_coll_id_t>(tag);
  return args;
}

}  // namespace

Messages::Messages(Context& context, GroupInfo group_info)
    : context_(context), group_info_(std::move(group_info)), own_word_(word_of(group_info_.rank)) {}

Task Messages::transfer(const Step& step) {
  const int self = group_info_.rank;
  std::vector<ucc_coll_args_t> calls;
  calls.reserve(step.sends.size() + step.receives.size());
  std::vector<int> untested;
  // Sends go first, because posting a receive polls for a while.
  for (const auto& [peer, bytes] : step.sends) {
    if (!std::exchange(links_[peer].has_sent, true)) {
      calls.push_back(message(self, peer, kLinkTestTag, bytes_of(own_word_)));
    }
    calls.push_back(message(self, peer, step.tag, bytes));
  }
  for (const auto& [peer, bytes] : step.receives) {
    if (Link& link = links_[peer]; !std::exchange(link.has_received, true)) {
      calls.push_back(message(peer, self, kLinkTestTag, bytes_of(link.word)));
      untested.push_back(peer);
    }
    calls.push_back(message(peer, self, step.tag, bytes));
  }
  co_await context_.run(calls);
  for (const int peer : untested) {
    if (links_[peer].word != word_of(peer)) {
      throw EngineError(
          cat("it reported success, but delivered wrong data from rank ", group_info_.ranks[peer]));
    }
  }
}

}  // namespace ucc_safe::ucc
