// The check and the commit over a network. Their steps and their receives are the same for every
// call, so they finish even if the ranks' calls differ.
#include "collectives/network.h"

namespace ucc_safe {
namespace {

constexpr int kRecordTag = Step::kTags - 1;

}  // namespace

void Network::begin_op() {
  // The check also tells the ranks of a node each other's factors.
  needs_check_ = header.compare || reducer.reduction.op == Operator::PremulSum;
}

Task Network::check() {
  if (needs_check_) {
    co_await check_with({}, false, 0);
  }
  needs_commit_ = true;
}

Task Network::check_with(ConstBytes own, bool reduces, std::size_t size) {
  needs_check_ = false;
  own_.summary = {header.own};
  own_.size = reduces ? size : own.size();
  reduces ? reducer.widen(own, own_.payload) : copy_bytes(own_.payload, own);
  co_await exchange_records(reduces);
  if (header.compare && !result_->summary.agrees()) {
    throw CallHeader::Disagreement();
  }
  if (result_->size != size) {
    throw EngineError("the ranks' calls differ, and UCC_SAFE_CHECKS=1 would tell how");
  }
}

Task Network::commit() {
  if (std::exchange(needs_commit_, false)) {
    own_.summary = {header.own};
    own_.size = 0;
    co_await exchange_records(false);
  }
}

Task Network::exchange_records(bool reduces) {
  ++exchanges_;
  const auto record_of = [&](int index) {
    return reinterpret_cast<const Record*>(rounds_->received(index));
  };
  if (rounds_) {
    rounds_->shared(own_.used());
    co_await run_round();
    for (int index = 0; index < rounds_->size(); ++index) {
      header.all[index] = index == local_rank ? header.own : record_of(index)->summary.common;
      if (local_rank == 0 && index > 0) {
        merge(*record_of(index), true, reduces);
      }
    }
  }
  if (local_rank == 0) {
    for (const Tree::Join& join : joins) {
      co_await exchange_record(nodes[join.partner][0], join.sends(), join.receives());
      if (join.receives()) {
        merge(incoming_, join.is_left(), reduces);
      }
    }
    const Tree::Join& first = joins[0];
    if (first.is_fold) {
      co_await exchange_record(nodes[first.partner][0], first.receives(), first.sends());
    }
    result_ = first.receives() ? &own_ : &incoming_;
  }
  if (rounds_) {
    rounds_->shared(local_rank == 0 ? result_->used() : ConstBytes());
    co_await run_round();
    result_ = local_rank == 0 ? result_ : record_of(0);
  }
}

Task Network::exchange_record(int peer, bool sends, bool receives) {
  Step step{kRecordTag};
  if (sends) {
    own_.checksum = checksum_of(own_, rank);
    step.send(peer, own_.used());
  }
  if (receives) {
    step.receive(peer, std::as_writable_bytes(std::span(&incoming_, 1)));
  }
  co_await engine.transfer(step);
  if (receives &&
      (incoming_.size > kInlineBytes || incoming_.checksum != checksum_of(incoming_, peer))) {
    throw EngineError("it reported success, but delivered wrong data");
  }
}

// Payloads that do not fit together come from calls that differ, and are dropped.
void Network::merge(const Record& other, bool is_left, bool reduces) {
  own_.summary.merge(other.summary);
  if (reduces ? own_.size != other.size : own_.size + other.size > kInlineBytes) {
    own_.size = 0;
  } else if (reduces) {
    const std::array<const std::byte*, 2> sources{is_left ? own_.payload : other.payload,
                                                  is_left ? other.payload : own_.payload};
    reducer.reduce(kernels::Stage::Middle, sources, own_.payload,
                   own_.size * kCacheLine / reducer.widened(kCacheLine));
  } else {
    if (!is_left) {
      std::memmove(own_.payload + other.size, own_.payload, own_.size);
    }
    std::memcpy(own_.payload + (is_left ? own_.size : 0), other.payload, other.size);
    own_.size += other.size;
  }
}

// It covers the number of the exchange, so a buffer that was never written does not pass.
std::uint64_t Network::checksum_of(const Record& record, int writer) const {
  const ConstBytes bytes = record.used().subspan(sizeof record.checksum);
  std::uint64_t checksum = mix(mix(0, exchanges_), writer);
  std::uint64_t word = 0;
  std::size_t offset = 0;
  for (; offset + sizeof word <= bytes.size(); offset += sizeof word) {
    std::memcpy(&word, &bytes[offset], sizeof word);
    checksum = mix(checksum, word);
  }
  for (const std::byte last : bytes.subspan(offset)) {
    checksum = mix(checksum, std::to_integer<std::uint64_t>(last));
  }
  return checksum;
}

}  // namespace ucc_safe
