#include "tensors/lowering.h"

#include "common/hash.h"
#include "tensors/compat.h"

namespace ucc_safe {
namespace {

using kernels::Scalar;

std::optional<Scalar> scalar_of(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kBool: return Scalar::Bool;
    case at::kChar: return Scalar::Int8;
    case at::kByte: return Scalar::UInt8;
    case at::kShort: return Scalar::Int16;
    case at::kUInt16: return Scalar::UInt16;
    case at::kInt: return Scalar::Int32;
    case at::kUInt32: return Scalar::UInt32;
    case at::kLong: return Scalar::Int64;
    case at::kUInt64: return Scalar::UInt64;
    case at::kHalf: return Scalar::Float16;
    case at::kBFloat16: return Scalar::BFloat16;
    case at::kFloat: return Scalar::Float32;
    case at::kDouble: return Scalar::Float64;
    default: return std::nullopt;
  }
}

Operator operator_of(const c10d::ReduceOp& op, CallKind call) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM: return Operator::Sum;
    case c10d::ReduceOp::AVG: return Operator::Avg;
    case c10d::ReduceOp::PRODUCT: return Operator::Product;
    case c10d::ReduceOp::MIN: return Operator::Min;
    case c10d::ReduceOp::MAX: return Operator::Max;
    case c10d::ReduceOp::BAND: return Operator::And;
    case c10d::ReduceOp::BOR: return Operator::Or;
    case c10d::ReduceOp::BXOR: return Operator::Xor;
    case c10d::ReduceOp::PREMUL_SUM: return Operator::PremulSum;
    default: TORCH_CHECK_VALUE(false, Argument{call, "op"}, " is no reduction");
  }
}

double factor_of(const c10d::ReduceOp& op, CallKind call) {
  const auto* given = dynamic_cast<const PremulSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(given != nullptr, Argument{call, "op"}, " is PREMUL_SUM without a factor");
  return given->tensor_factor.defined() ? given->tensor_factor.item<double>()
                                        : given->double_factor;
}

DeviceKind kind_of_device(const at::Tensor& tensor) {
  return tensor.is_cpu()    ? DeviceKind::Cpu
         : tensor.is_cuda() ? DeviceKind::Cuda
         : tensor.is_xpu()  ? DeviceKind::Xpu
                            : DeviceKind::Other;
}

std::uint64_t digest(c10::ArrayRef<std::int64_t> values) {
  std::uint64_t state = 0;
  for (const std::int64_t value : values) {
    state = mix(state, value);
  }
  return state | 1;  // 0 stands for none
}

// A step for tensors like this one.
Step start(CallKind kind, const at::Tensor& model) {
  Step step;
  step.dtype = model.scalar_type();
  step.signature.kind = kind;
  step.signature.device = kind_of_device(model);
  step.signature.count = model.numel();
  step.signature.dtype = dtype_name(step.dtype);
  return step;
}

Step start(const at::Tensor& model, Argument argument) {
  check_dense(model, argument);
  return start(argument.call, model);
}

}  // namespace

Step Lowering::in_place(CallKind kind, const at::Tensor& tensor, bool reads, bool writes) const {
  Step step = start(tensor, {kind, "tensor"});
  step.out.tensors = {tensor};
  step.reads_out = reads;
  step.writes_out = writes;
  if (writes) {
    check_writable(tensor, {kind, "tensor"});
  }
  return step;
}

Side Lowering::divide(Divided divided, Argument argument, const at::Tensor& model) const {
  Side side{{divided.tensors.begin(), divided.tensors.end()}, {}};
  if (divided.is_list) {
    check_length(side.tensors.size(), argument, party_.size(), "rank");
  }
  for (const at::Tensor& tensor : side.tensors) {
    check_alike(tensor, argument, model);
    side.counts.push_back(tensor.numel());
  }
  if (divided.splits != nullptr) {
    const bool is_input = std::string_view(argument.name) == "input";
    side.counts = split_counts(
        side.tensors[0], *divided.splits,
        {argument.call, is_input ? "input_split_sizes" : "output_split_sizes"}, party_.size());
  } else if (!divided.is_list) {
    check_count(side.tensors[0], argument, model.numel() * party_.size());
    side.counts.assign(party_.size(), model.numel());
  }
  return side;
}

Side Lowering::only_for(std::int64_t rank, const at::Tensor& tensor) const {
  Side side{{tensor}, std::vector<std::int64_t>(party_.size())};
  side.counts[rank] = tensor.numel();
  return side;
}

void Lowering::set_parts(Step& step, const Side& side) const {
  if (std::ranges::count(side.counts, side.counts[0]) < party_.size()) {
    step.signature.count = c10::sum_integers(side.counts);
    step.signature.layout = digest(side.counts);
  }
}

void Lowering::set_root(Step& step, std::int64_t root, const char* name) const {
  check_rank(root, {step.signature.kind, name}, party_.size());
  step.root = static_cast<int>(root);
  step.signature.rank = party_.ranks[root];
}

void Lowering::set_reduction(Step& step, const c10d::ReduceOp& op) const {
  const CallKind call = step.signature.kind;
  const Operator ours = operator_of(op, call);
  const auto scalar = scalar_of(step.dtype);
  const bool is_linear =
      ours == Operator::Sum || ours == Operator::Avg || ours == Operator::PremulSum;
  TORCH_CHECK_VALUE(scalar.has_value(), Argument{call, "tensor"}, " has dtype ",
                    step.signature.dtype.view(), ", which can be moved but not reduced");
  TORCH_CHECK_VALUE(
      kernels::supports(*scalar, ours) && (is_linear || !c10::isComplexType(step.dtype)),
      Argument{call, "op"}, " is ", operator_name(ours), ", which is not defined for dtype ",
      step.signature.dtype.view());
  step.signature.op = ours;
  step.reduction = {*scalar, ours, party_.size()};
  step.factor = ours == Operator::PremulSum ? factor_of(op, call) : 1;
}

Step Lowering::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  if (tensor.defined() && tensor.is_sparse()) {
    return sparse_all_reduce(tensor, op);
  }
  Step step = in_place(CallKind::AllReduce, tensor, true, true);
  set_reduction(step, op);
  return step;
}

Step Lowering::sparse_all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  Step step = start(CallKind::SparseAllReduce, tensor);
  step.out.tensors = {tensor};
  step.reads_out = true;
  step.signature.layout = mix(digest(tensor.sizes()), tensor.sparse_dim()) | 1;
  set_reduction(step, op);
  const bool fractional = tensor.is_floating_point() || tensor.is_complex();
  TORCH_CHECK_VALUE(
      step.reduction.op == Operator::Sum || (step.reduction.op == Operator::Avg && fractional),
      Argument{CallKind::AllReduce, "op"},
      " must be SUM for a sparse tensor, or AVG for one of floats");
  return step;
}

Step Lowering::reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, std::int64_t root) const {
  Step step = in_place(CallKind::Reduce, tensor, true, root == party_.rank);
  set_root(step, root, "the root (dst)");
  set_reduction(step, op);
  return step;
}

Step Lowering::broadcast(const at::Tensor& tensor, std::int64_t root) const {
  Step step = in_place(CallKind::Broadcast, tensor, root == party_.rank, root != party_.rank);
  set_root(step, root, "the root (src)");
  return step;
}

Step Lowering::reduce_scatter(const at::Tensor& output, Divided input,
                              const c10d::ReduceOp& op) const {
  constexpr CallKind kCall = CallKind::ReduceScatter;
  Step step = start(output, {kCall, "output"});
  step.in = divide(input, {kCall, input.is_list ? "input_list" : "input"}, output);
  step.out.tensors = {output};
  check_count(output, {kCall, "output"}, step.in.counts[party_.rank]);
  check_writable(output, {kCall, "output"});
  set_parts(step, step.in);
  set_reduction(step, op);
  return step;
}

Step Lowering::all_gather(Divided output, const at::Tensor& input) const {
  constexpr CallKind kCall = CallKind::AllGather;
  const Argument outputs{kCall, output.is_list ? "the output tensor_list" : "output_tensor"};
  Step step = start(input, {kCall, "the input tensor"});
  step.in.tensors = {input};
  step.out = divide(output, outputs, input);
  check_count(input, {kCall, "the input tensor"}, step.out.counts[party_.rank]);
  check_writable(output.tensors, outputs);
  set_parts(step, step.out);
  return step;
}

Step Lowering::gather(Divided output, const at::Tensor& input, std::int64_t root) const {
  constexpr CallKind kCall = CallKind::Gather;
  Step step = start(input, {kCall, "tensor"});
  set_root(step, root, "the root (dst)");
  step.in = only_for(root, input);
  step.out.counts.resize(party_.size());
  if (root == party_.rank) {
    const Argument outputs{kCall, output.is_list ? "gather_list" : "output"};
    step.out = divide(output, outputs, input);
    check_count(input, {kCall, "tensor"}, step.out.counts[root]);
    check_writable(output.tensors, outputs);
  }
  return step;
}

Step Lowering::scatter(const at::Tensor& output, Divided input, std::int64_t root) const {
  constexpr CallKind kCall = CallKind::Scatter;
  Step step = start(output, {kCall, "tensor"});
  set_root(step, root, "the root (src)");
  step.in.counts.resize(party_.size());
  step.out = only_for(root, output);
  check_writable(output, {kCall, "tensor"});
  if (root == party_.rank) {
    step.in = divide(input, {kCall, "scatter_list"}, output);
    check_count(output, {kCall, "tensor"}, step.in.counts[root]);
  }
  return step;
}

Step Lowering::all_to_all(Divided output, Divided input) const {
  constexpr CallKind kCall = CallKind::AllToAll;
  const Argument inputs{kCall, input.is_list ? "input_tensor_list" : "input"};
  const Argument outputs{kCall, output.is_list ? "output_tensor_list" : "output"};
  if (input.is_list) {
    check_length(input.tensors.size(), inputs, party_.size(), "rank");
  }
  const at::Tensor& model = input.tensors[0];
  Step step = start(model, inputs);
  step.in = divide(input, inputs, model);
  step.out = divide(output, outputs, model);
  step.signature.count = c10::sum_integers(step.in.counts);
  check_writable(output.tensors, outputs);
  const int self = party_.rank;
  TORCH_CHECK_VALUE(step.in.counts[self] == step.out.counts[self], outputs, " has ",
                    step.out.counts[self], " elements for what this rank sends to itself, but ",
                    inputs.name, " has ", step.in.counts[self], "; check the split sizes");
  return step;
}

Step Lowering::send(const at::Tensor& tensor, int peer) const {
  Step step = in_place(CallKind::Send, tensor, true, false);
  set_root(step, peer, "dst");
  return step;
}

Step Lowering::recv(const at::Tensor& tensor, std::optional<int> peer) const {
  Step step = in_place(CallKind::Recv, tensor, false, true);
  if (peer) {
    set_root(step, *peer, "src");
  }
  return step;
}

}  // namespace ucc_safe
