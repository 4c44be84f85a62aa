// The c10d collectives. Each lowers its arguments to TensorOps and submits them.
#pragma once

#include "tensors/compat.h"
#include "tensors/lowering.h"
#include "tensors/work.h"

namespace ucc_safe {

// The base of our backends. torch 2.14 renames several of these methods and forwards between the
// names, so we override the old ones.
class Collectives : public BackendBase {
 public:
  using TensorLists = std::vector<Tensors>;

  explicit Collectives(const GroupInfo& group_info)
      : BackendBase(group_info.rank, group_info.size()) {}

  // Runs a validated call. A timeout of zero or less means the group's timeout.
  virtual WorkPtr submit(TensorOps&& ops, Request request) = 0;

  // NOLINTNEXTLINE(readability-const-return-type): c10d declares it so
  const std::string getBackendName() const final { return "ucc_safe"; }
  void setSequenceNumberForGroup() final {}

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) final {
    return post(
        lower_.all_reduce(only(tensors, {CallKind::AllReduce, "tensors"}), options.reduceOp),
        options);
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) final {
    return allreduce(tensors, options);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) final {
    const auto lower_one = [&](std::size_t i) {
      return lower_.all_reduce(tensors[i], options.reduceOp);
    };
    return post_coalesced(CallKind::AllReduce, tensors, tensors.size(), lower_one, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) final {
    return post(lower_.reduce(only(tensors, {CallKind::Reduce, "tensors"}), options.reduceOp,
                              options.rootRank),
                options);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) final {
    return post(lower_.broadcast(only(tensors, {CallKind::Broadcast, "tensors"}), options.rootRank),
                options);
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) final {
    return post(lower_.all_gather(SplitArg::list(only(outputs, {CallKind::AllGather, "outputs"})),
                                  only(inputs, {CallKind::AllGather, "inputs"})),
                options);
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) final {
    return post(lower_.all_gather(SplitArg::evenly(output), input), options);
  }

  // The outer list is indexed by rank, and the inner ones by tensor.
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) final {
    check_length(outputs.size(), {CallKind::AllGather, "output_tensor_lists"}, size_, "rank");
    const auto lower_one = [&](std::size_t i) {
      Tensors parts;
      for (const Tensors& of_rank : outputs) {
        check_length(of_rank.size(), {CallKind::AllGather, "each of output_tensor_lists"},
                     inputs.size(), "input");
        parts.push_back(of_rank[i]);
      }
      return lower_.all_gather(SplitArg::list(parts), inputs[i]);
    };
    return post_coalesced(CallKind::AllGather, inputs, inputs.size(), lower_one, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) final {
    const auto lower_one = [&](std::size_t i) {
      return lower_.all_gather(SplitArg::evenly(outputs[i]), inputs[i]);
    };
    return post_coalesced(CallKind::AllGather, inputs, outputs.size(), lower_one, options);
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) final {
    return post(lower_.gather(list_of_root(outputs, {CallKind::Gather, "outputs"}),
                              only(inputs, {CallKind::Gather, "inputs"}), options.rootRank),
                options);
  }

#if UCC_SAFE_TORCH_AT_LEAST(2, 14)
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) final {
    return post(lower_.gather(SplitArg::evenly(output), input, options.rootRank), options);
  }
#endif

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) final {
    return post(
        lower_.scatter(only(outputs, {CallKind::Scatter, "outputs"}),
                       list_of_root(inputs, {CallKind::Scatter, "inputs"}), options.rootRank),
        options);
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) final {
    return post(
        lower_.reduce_scatter(only(outputs, {CallKind::ReduceScatter, "outputs"}),
                              SplitArg::list(only(inputs, {CallKind::ReduceScatter, "inputs"})),
                              options.reduceOp),
        options);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) final {
    return post(lower_.reduce_scatter(output, SplitArg::evenly(input), options.reduceOp), options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) final {
    const auto lower_one = [&](std::size_t i) {
      return lower_.reduce_scatter(outputs[i], SplitArg::evenly(inputs[i]), options.reduceOp);
    };
    return post_coalesced(CallKind::ReduceScatter, inputs, outputs.size(), lower_one, options);
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) final {
    return post(lower_.all_to_all(SplitArg::list(outputs), SplitArg::list(inputs)), options);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) final {
    return post(lower_.all_to_all(SplitArg::by_rows(output, output_splits),
                                  SplitArg::by_rows(input, input_splits)),
                options);
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) final { return post(TensorOp(), options); }

  WorkPtr send(Tensors& tensors, int peer, int tag) final {
    return post_message(lower_.send(only(tensors, {CallKind::Send, "tensors"}), peer), tag);
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) final {
    return post_message(lower_.recv(only(tensors, {CallKind::Recv, "tensors"}), peer), tag);
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) final {
    return post_message(lower_.recv(only(tensors, {CallKind::Recv, "tensors"}), std::nullopt), tag);
  }

 protected:
  Lowering lower_{rank_, size_};

 private:
  // For gather and scatter, where only the root passes a list.
  static SplitArg list_of_root(const TensorLists& lists, Argument argument) {
    return lists.empty() ? SplitArg::list({}) : SplitArg::list(only(lists, argument));
  }

  WorkPtr post_ops(TensorOps&& ops, Request request) {
    WorkPtr work = submit(std::move(ops), request);
    if (work) {
      report_completion_of(*work);
    }
    return work;
  }

  WorkPtr post(TensorOp&& tensor_op, const auto& options) {
    TensorOps ops;
    ops.push_back(std::move(tensor_op));
    return post_ops(std::move(ops), {options.timeout, options.asyncOp});
  }

  WorkPtr post_message(TensorOp&& tensor_op, int tag) {
    UCC_SAFE_CHECK_ARGUMENT(tag >= 0, Argument{tensor_op.signature.kind, "tag"}, " is ", tag,
                            ", but must not be negative");
    TensorOps ops;
    ops.push_back(std::move(tensor_op));
    return post_ops(std::move(ops), {.tag = tag});
  }

  // `lower_one(i)` gives the op for inputs[i].
  WorkPtr post_coalesced(CallKind call, const Tensors& inputs, std::size_t outputs,
                         const auto& lower_one, const auto& options) {
    UCC_SAFE_CHECK_ARGUMENT(!inputs.empty(), Argument{call, "the list of input tensors"},
                            " is empty");
    check_length(outputs, {call, "the list of outputs"}, inputs.size(), "input");
    TensorOps ops;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      ops.push_back(lower_one(i));
      ops.back().signature.part = i;
      ops.back().signature.parts = inputs.size();
    }
    return post_ops(std::move(ops), {options.timeout, options.asyncOp});
  }
};

}  // namespace ucc_safe
