#include "device/transfer.h"

#include <ATen/ATen.h>

#include "common/doorbell.h"
#include "device/streams.h"
#include "engines/self_test.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kScratch = 32 * kMiB;

Bytes memory_of(const at::Tensor& flat) {
  return flat.defined() ? Bytes(static_cast<std::byte*>(flat.data_ptr()), flat.nbytes()) : Bytes();
}

// Half types accumulate in float32, and MIN and MAX propagate NaN.
void reduce_rows(const at::Tensor& rows, const c10d::ReduceOp& op, at::Tensor result) {
  const at::ScalarType dtype = result.scalar_type();
  switch (op) {
    case c10d::ReduceOp::AVG: at::mean_out(result, rows, 0, false, dtype); break;
    case c10d::ReduceOp::PRODUCT: at::prod_out(result, rows, 0, false, dtype); break;
    case c10d::ReduceOp::MIN: at::amin_out(result, rows, 0); break;
    case c10d::ReduceOp::MAX: at::amax_out(result, rows, 0); break;
    default: at::sum_out(result, rows, 0, false, dtype);
  }
}

}  // namespace

Transfer::Transfer(std::shared_ptr<Transport> transport, const GroupInfo& group_info,
                   const TensorOps& ops)
    : transport_(std::move(transport)),
      rank_(group_info.rank),
      size_(group_info.size()),
      task_(run()) {
  buffers_->calls = flatten(ops, rank_, false);
}

Transfer::~Transfer() {
  if (!finished_) {
    leak(buffers_);
    leak(transport_);
  }
}

bool Transfer::advance() {
  const BelowAutograd guard;
  while (!task_.done() && task_.step()) {
    ++progress_;
  }
  return finished_;
}

Task Transfer::run() {
  for (const FlatCall& call : buffers_->calls) {
    if (call.kind == CallKind::AllReduce || call.kind == CallKind::Reduce) {
      co_await reduce(call);
    } else if (call.kind == CallKind::ReduceScatter) {
      const Tensors shards = call.in[0].tensor_split(size_);
      co_await reduce_shards(shards, call.out[0], call.op);
    } else if (call.kind == CallKind::Broadcast) {
      co_await broadcast(call);
    } else {
      const bool gathers = call.kind == CallKind::AllGather;
      to_ = gathers ? Tensors(size_, call.in[0]) : call.in;
      from_ = gathers ? call.out[0].tensor_split(size_) : call.out;
      co_await exchange();
    }
    call.copy_back();
  }
  finished_ = true;
}

Task Transfer::reduce(const FlatCall& call) {
  const auto wants = [&](int rank) { return call.kind != CallKind::Reduce || rank == call.root; };
  const Tensors shards = call.out[0].tensor_split(size_);
  buffers_->result = wants(rank_) ? shards[rank_] : at::empty_like(shards[rank_]);
  co_await reduce_shards(shards, buffers_->result, call.op);
  for (int rank = 0; rank < size_; ++rank) {
    to_[rank] = wants(rank) ? buffers_->result : at::Tensor();
    from_[rank] = wants(rank_) ? shards[rank] : at::Tensor();
  }
  co_await exchange();
}

// The root sends one shard to each rank, which passes it on.
Task Transfer::broadcast(const FlatCall& call) {
  const Tensors shards = call.out[0].tensor_split(size_);
  const bool is_root = rank_ == call.root;
  to_ = is_root ? shards : Tensors(size_);
  from_ = Tensors(size_);
  from_[call.root] = shards[rank_];
  co_await exchange();
  to_ = Tensors(size_, shards[rank_]);
  to_[call.root].reset();
  from_ = is_root ? Tensors(size_) : shards;
  co_await exchange();
}

// The first shard is the longest, so all ranks run the same number of rounds.
Task Transfer::reduce_shards(const Tensors& shards, const at::Tensor& result,
                             const c10d::ReduceOp& op) {
  const std::int64_t length = static_cast<std::int64_t>(kScratch) / result.element_size() / size_;
  to_.resize(size_);
  from_.resize(size_);
  for (std::int64_t start = 0; start < shards[0].numel(); start += length) {
    const auto chunk_of = [&](const at::Tensor& flat) {
      return flat.slice(0, start, start + length);
    };
    const at::Tensor chunk = chunk_of(result);
    from_.clear();
    buffers_->rows.reset();  // so that the allocator can give the same block again
    buffers_->rows = at::empty({size_, chunk.numel()}, chunk.options());
    std::ranges::transform(shards, to_.begin(), chunk_of);
    from_ = buffers_->rows.unbind();
    co_await exchange();
    if (chunk.numel() > 0) {
      reduce_rows(buffers_->rows, op, chunk);
    }
  }
}

Task Transfer::exchange() {
  const Event ready(current_stream(buffers_->calls[0].out[0].device()));
  if (const Bytes own = memory_of(from_[rank_]);
      !own.empty() && own.data() != memory_of(to_[rank_]).data()) {
    from_[rank_].copy_(to_[rank_]);
  }
  Round round;
  for (int rank = 0; rank < size_; ++rank) {
    const Bytes into = rank == rank_ ? Bytes() : memory_of(from_[rank]);
    round.out.emplace_back(rank == rank_ ? Bytes() : memory_of(to_[rank]));
    round.in.push_back({into.size(), into.data()});
  }
  co_await until([&] { return ready.query(); });
  exchanging_ = true;
  co_await transport_->exchange(round);
  exchanging_ = false;
}

void self_test(const std::shared_ptr<Transport>& transport, const GroupInfo& group_info,
               c10::Device device, const CancelCheck& cancel_check) {
  const std::int64_t size = group_info.size();
  const Seconds limit = 10s + 20ms * size;
  // UCX moves small and large parts in different ways.
  for (const std::int64_t shard : {1, 32 * 1024}) {
    const at::Tensor pattern = at::arange(1, shard * size + 1, at::kLong);
    TensorOps ops(1);
    ops[0].signature.kind = CallKind::AllReduce;
    ops[0].out.tensors = {(pattern * (group_info.rank + 1)).to(device)};
    Transfer transfer(transport, group_info, ops);
    Backoff backoff(Backoff::Role::Caller);
    for (Stopwatch waited; !transfer.advance(); backoff.pause(false)) {
      cancel_check();
      if (waited.elapsed() > limit) {
        throw SetupTimeout(cat("its test collective did not finish within ", limit.count(), " s"));
      }
    }
    if (!ops[0].out.tensors[0].cpu().equal(pattern * (size * (size + 1) / 2))) {
      throw EngineError("its test collective gave a wrong sum");
    }
  }
}

}  // namespace ucc_safe
