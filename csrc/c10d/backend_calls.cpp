// The c10d collectives. Each lowers its arguments and posts the result.
#include "c10d/backend.h"
#include "tensors/cpu_calls.h"
#include "tensors/interpreter.h"

namespace ucc_safe {
namespace {

// For gather and scatter, where only the root passes a list.
const Tensors& list_of_root(const Backend::TensorLists& lists, Argument argument) {
  static const Tensors kNone;
  return lists.empty() ? kNone : only(lists, argument);
}

template <typename Lower>
TensorOps for_each_tensor(CallKind call, const Tensors& inputs, std::size_t outputs, Lower lower) {
  UCC_SAFE_CHECK_ARGUMENT(!inputs.empty(), Argument{call, "the list of input tensors"},
                          " is empty");
  check_length(outputs, {call, "the list of outputs"}, inputs.size(), "input");
  TensorOps ops;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    ops.push_back(lower(i));
    ops.back().signature.part = i;
    ops.back().signature.parts = inputs.size();
  }
  return ops;
}

// Programs match on Gloo's message for this failure, so it is appended to ours.
std::string gloo_message(const Failure& failure, const GroupInfo& group_info, bool wait_all_ranks) {
  if (group_info.rank != 0) {
    return cat("Rank ", group_info.rank,
               " successfully reached monitoredBarrier, but received errors "
               "while waiting for send/recv from rank 0");
  }
  std::vector<std::string> culprits;
  for (int rank = 1; rank < group_info.size() && (wait_all_ranks || culprits.empty()); ++rank) {
    if (contains(failure.ranks, group_info.ranks[rank])) {
      culprits.push_back(std::to_string(rank));
    }
  }
  return culprits.empty() ? "Rank 0 failed to pass monitoredBarrier"
                          : cat(wait_all_ranks ? "Ranks " : "Rank ", join(culprits, ", "),
                                " failed to pass monitoredBarrier");
}

}  // namespace

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return post(lower().all_reduce(only(tensors, {CallKind::AllReduce, "tensors"}), options.reduceOp),
              timing(options));
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  const auto lower_one = [&](std::size_t i) {
    return lower().all_reduce(tensors[i], options.reduceOp);
  };
  return post(for_each_tensor(CallKind::AllReduce, tensors, tensors.size(), lower_one),
              timing(options));
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return post(lower().reduce(only(tensors, {CallKind::Reduce, "tensors"}), options.reduceOp,
                             options.rootRank),
              timing(options));
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return post(lower().broadcast(only(tensors, {CallKind::Broadcast, "tensors"}), options.rootRank),
              timing(options));
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  return post(lower().all_gather(SplitArg::list(only(outputs, {CallKind::AllGather, "outputs"})),
                                 only(inputs, {CallKind::AllGather, "inputs"})),
              timing(options));
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  return post(lower().all_gather(SplitArg::evenly(output), input), timing(options));
}

// The outer list is indexed by rank, and the inner ones by tensor.
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  check_length(outputs.size(), {CallKind::AllGather, "output_tensor_lists"}, size_, "rank");
  const auto lower_one = [&](std::size_t i) {
    Tensors parts;
    for (const Tensors& of_rank : outputs) {
      check_length(of_rank.size(), {CallKind::AllGather, "each of output_tensor_lists"},
                   inputs.size(), "input");
      parts.push_back(of_rank[i]);
    }
    return lower().all_gather(SplitArg::list(parts), inputs[i]);
  };
  return post(for_each_tensor(CallKind::AllGather, inputs, inputs.size(), lower_one),
              timing(options));
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  const auto lower_one = [&](std::size_t i) {
    return lower().all_gather(SplitArg::evenly(outputs[i]), inputs[i]);
  };
  return post(for_each_tensor(CallKind::AllGather, inputs, outputs.size(), lower_one),
              timing(options));
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return post(lower().gather(SplitArg::list(list_of_root(outputs, {CallKind::Gather, "outputs"})),
                             only(inputs, {CallKind::Gather, "inputs"}), options.rootRank),
              timing(options));
}

WorkPtr Backend::gather_flat(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) {
  return post(lower().gather(SplitArg::evenly(output), input, options.rootRank), timing(options));
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ScatterOptions& options) {
  return post(lower().scatter(only(outputs, {CallKind::Scatter, "outputs"}),
                              SplitArg::list(list_of_root(inputs, {CallKind::Scatter, "inputs"})),
                              options.rootRank),
              timing(options));
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  return post(
      lower().reduce_scatter(only(outputs, {CallKind::ReduceScatter, "outputs"}),
                             SplitArg::list(only(inputs, {CallKind::ReduceScatter, "inputs"})),
                             options.reduceOp),
      timing(options));
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  return post(lower().reduce_scatter(output, SplitArg::evenly(input), options.reduceOp),
              timing(options));
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  const auto lower_one = [&](std::size_t i) {
    return lower().reduce_scatter(outputs[i], SplitArg::evenly(inputs[i]), options.reduceOp);
  };
  return post(for_each_tensor(CallKind::ReduceScatter, inputs, outputs.size(), lower_one),
              timing(options));
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return post(lower().all_to_all(SplitArg::list(outputs), SplitArg::list(inputs)), timing(options));
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<std::int64_t>& output_splits,
                               std::vector<std::int64_t>& input_splits,
                               const c10d::AllToAllOptions& options) {
  return post(lower().all_to_all(SplitArg::by_rows(output, output_splits),
                                 SplitArg::by_rows(input, input_splits)),
              timing(options));
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return post(TensorOp(), timing(options));
}

// Our ordinary barrier already names the missing ranks.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  python::translate_errors([&] {
    if (options.timeout == 0ms) {
      throw Error(Failure::Kind::Timeout, {},
                  cat("Rank ", rank_, " timed out in monitoredBarrier after 0 ms"));
    }
    const TensorCallPtr call = make_cpu_collective(TensorOps(1), group_->group_info());
    start_call(group_, call, request_for({options.timeout, true}, 0));
    group_->wait(*call, kForever, python::check_signals);
    if (auto failure = call->failure()) {
      failure->message += "\n" + gloo_message(*failure, group_->group_info(), wait_all_ranks);
      throw Error(*failure);
    }
  });
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return post(lower().send(only(tensors, {CallKind::Send, "tensors"}), peer), {}, tag);
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return post(lower().recv(only(tensors, {CallKind::Recv, "tensors"}), peer), {}, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return post(lower().recv(only(tensors, {CallKind::Recv, "tensors"}), std::nullopt), {}, tag);
}

}  // namespace ucc_safe
