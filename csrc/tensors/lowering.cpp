#include "tensors/lowering.h"

#include "common/hash.h"
#include "tensors/compat.h"
#include "tensors/storage_guard.h"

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
    default: refuse(c10::str(Argument{call, "op"}, " is no reduction"));
  }
}

double factor_of(const c10d::ReduceOp& op, CallKind call) {
  const auto* given = dynamic_cast<const PremulSupplement*>(op.supplement_.get());
  UCC_SAFE_CHECK_ARGUMENT(given != nullptr, Argument{call, "op"},
                          " is PREMUL_SUM without a factor");
  UCC_SAFE_CHECK_ARGUMENT(
      !given->tensor_factor.defined() || !is_pending_output(given->tensor_factor),
      Argument{call, "the factor"},
      " is the output of another call that has not finished; wait() for that first");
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

Shape shape_of(at::IntArrayRef sizes) {
  return sizes.size() < 2 ? Shape() : Shape({sizes.data(), sizes.size()});
}

// torch passes a complex tensor as pairs of reals. A flat one must still count as flat.
Shape shape_of(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes();
  const bool is_pairs =
      sizes.size() > 1 && sizes.back() == 2 && tensor.is_view() && tensor._base().is_complex();
  return is_pairs && shape_of(sizes.slice(0, sizes.size() - 1)).is_flat() ? Shape()
                                                                          : shape_of(sizes);
}

// torch passes a complex sparse tensor as a view of reals, through which no result would reach it.
at::Tensor behind_view_as_real(const at::Tensor& sparse) {
  if (!sparse.is_view() || !sparse._base().is_complex()) {
    return sparse;
  }
  const at::Tensor base(sparse._base());
  UCC_SAFE_CHECK_ARGUMENT(
      base.is_sparse() && sparse_parts(base).indices().is_alias_of(sparse_parts(sparse).indices()),
      Argument{CallKind::AllReduce, "tensor"},
      " is a view of another sparse tensor; pass a clone()");
  return base;
}

// `other` is the call's other argument, which gives its shape to the parts of an even split.
std::vector<Shape> part_shapes(SplitArg split_arg, const TensorArgs& args,
                               const at::Tensor& other) {
  std::vector<Shape> shapes;
  if (split_arg.is_list) {
    for (const at::Tensor& tensor : split_arg.tensors) {
      shapes.push_back(shape_of(tensor));
    }
  } else if (split_arg.splits == nullptr) {
    shapes.push_back(shape_of(other));
  } else if (const at::Tensor& tensor = split_arg.tensors[0];
             tensor.dim() > 1 && tensor.numel() > 0) {
    at::DimVector sizes(tensor.sizes());
    for (const std::int64_t count : args.counts) {
      sizes[0] = count / (tensor.numel() / tensor.size(0));
      shapes.push_back(shape_of(sizes));
    }
  }
  return shapes;
}

// A TensorOp with the dtype, device and size of `model`.
TensorOp make_op(CallKind kind, const at::Tensor& model) {
  TensorOp tensor_op;
  tensor_op.dtype = model.scalar_type();
  tensor_op.signature.kind = kind;
  tensor_op.signature.device = kind_of_device(model);
  tensor_op.signature.count = model.numel();
  tensor_op.signature.dtype = dtype_name(tensor_op.dtype);
  return tensor_op;
}

TensorOp make_op(const at::Tensor& model, Argument argument) {
  check_dense(model, argument);
  return make_op(argument.call, model);
}

TensorOp in_place(CallKind kind, const at::Tensor& tensor, bool reads, bool writes) {
  TensorOp tensor_op = make_op(tensor, {kind, "tensor"});
  tensor_op.signature.shape = shape_of(tensor);
  tensor_op.out.tensors = {tensor};
  tensor_op.reads_out = reads;
  tensor_op.writes_out = writes;
  if (writes) {
    check_writable(tensor, {kind, "tensor"});
  }
  return tensor_op;
}

}  // namespace

TensorArgs Lowering::split_by_rank(SplitArg split_arg, Argument argument,
                                   const at::Tensor& model) const {
  TensorArgs args{{split_arg.tensors.begin(), split_arg.tensors.end()}, {}};
  if (split_arg.is_list) {
    check_length(args.tensors.size(), argument, size_, "rank");
    for (const at::Tensor& tensor : args.tensors) {
      check_alike(tensor, argument, model);
      args.counts.push_back(tensor.numel());
    }
    return args;
  }
  const at::Tensor& whole = args.tensors[0];
  check_alike(whole, argument, model);
  if (split_arg.splits != nullptr) {
    const bool is_input = std::string_view(argument.name) == "input";
    args.counts =
        split_counts(whole, *split_arg.splits,
                     {argument.call, is_input ? "input_split_sizes" : "output_split_sizes"}, size_);
  } else {
    check_joined(whole, argument, model, size_);
    args.counts.assign(size_, model.numel());
  }
  return args;
}

TensorArgs Lowering::only_for(std::int64_t rank, const at::Tensor& tensor) const {
  TensorArgs args{{tensor}, std::vector<std::int64_t>(size_)};
  args.counts[rank] = tensor.numel();
  return args;
}

// If the parts are uneven, the signature holds their total and a digest of their sizes.
void Lowering::set_parts(TensorOp& tensor_op, const TensorArgs& args) const {
  if (std::ranges::count(args.counts, args.counts[0]) < size_) {
    tensor_op.signature.count = c10::sum_integers(args.counts);
    tensor_op.signature.layout = digest(args.counts);
  }
}

// An argument with no tensors is one that only the root passes.
void Lowering::set_shapes(TensorOp& tensor_op, SplitArg output, SplitArg input) const {
  const auto has_shape = [](const at::Tensor& tensor) { return tensor.dim() > 1; };
  if (std::ranges::none_of(input.tensors, has_shape) &&
      std::ranges::none_of(output.tensors, has_shape)) {
    return;
  }
  const auto own_of = [&](SplitArg split_arg, SplitArg other) -> const at::Tensor& {
    const auto tensors = split_arg.tensors.empty() ? other.tensors : split_arg.tensors;
    return tensors[tensors.size() == 1 ? 0 : rank_];
  };
  const at::Tensor& in = own_of(input, output);
  const at::Tensor& out = own_of(output, input);
  if (input.splits != nullptr || (input.is_list && output.is_list)) {
    const bool by_rows = input.splits != nullptr;
    const Fit fit =
        fit_of(in.sizes(), out.sizes(), by_rows ? tensor_op.in.counts[rank_] : in.numel());
    UCC_SAFE_CHECK_ARGUMENT(fit != Fit::Scrambled, Argument{tensor_op.signature.kind, "the input"},
                            " has shape ", in.sizes(),
                            ", which would be scrambled in an output of shape ", out.sizes());
    // If the call reshapes this rank's own part, assume that it reshapes all, and compare none.
    if (by_rows ? !in.sizes().slice(in.dim() > 0).equals(out.sizes().slice(out.dim() > 0))
                : fit == Fit::Merged) {
      return;
    }
  }
  tensor_op.in.shapes = part_shapes(input, tensor_op.in, out);
  tensor_op.out.shapes = part_shapes(output, tensor_op.out, in);
}

void Lowering::set_root(TensorOp& tensor_op, std::int64_t root, const char* name) const {
  check_rank(root, {tensor_op.signature.kind, name}, size_);
  tensor_op.root = tensor_op.signature.rank = static_cast<int>(root);
}

void Lowering::set_reduction(TensorOp& tensor_op, const c10d::ReduceOp& op) const {
  const CallKind call = tensor_op.signature.kind;
  const Operator ours = operator_of(op, call);
  const auto scalar = scalar_of(tensor_op.dtype);
  const bool is_linear =
      ours == Operator::Sum || ours == Operator::Avg || ours == Operator::PremulSum;
  UCC_SAFE_CHECK_ARGUMENT(scalar.has_value(), Argument{call, "tensor"}, " has dtype ",
                          tensor_op.signature.dtype.view(), ", which can be moved but not reduced");
  UCC_SAFE_CHECK_ARGUMENT(
      kernels::supports(*scalar, ours) && (is_linear || !c10::isComplexType(tensor_op.dtype)),
      Argument{call, "op"}, " is ", operator_name(ours), ", which is not defined for dtype ",
      tensor_op.signature.dtype.view());
  tensor_op.signature.op = ours;
  tensor_op.reduction = {*scalar, ours, size_};
  tensor_op.factor = ours == Operator::PremulSum ? factor_of(op, call) : 1;
}

TensorOp Lowering::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  if (tensor.defined() && tensor.is_sparse()) {
    return sparse_all_reduce(behind_view_as_real(tensor), op);
  }
  TensorOp tensor_op = in_place(CallKind::AllReduce, tensor, true, true);
  set_reduction(tensor_op, op);
  return tensor_op;
}

TensorOp Lowering::sparse_all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  check_sparse(tensor, {CallKind::AllReduce, "tensor"});
  TensorOp tensor_op = make_op(CallKind::SparseAllReduce, tensor);
  tensor_op.out.tensors = {tensor};
  tensor_op.reads_out = true;
  tensor_op.signature.layout = mix(digest(tensor.sizes()), tensor.sparse_dim()) | 1;
  set_reduction(tensor_op, op);
  UCC_SAFE_CHECK_ARGUMENT(
      !c10::isBarebonesUnsignedType(tensor_op.dtype), Argument{CallKind::AllReduce, "tensor"},
      " is sparse, and torch cannot add those of dtype ", tensor_op.signature.dtype.view());
  const bool fractional = tensor.is_floating_point() || tensor.is_complex();
  UCC_SAFE_CHECK_ARGUMENT(tensor_op.reduction.op == Operator::Sum ||
                              (tensor_op.reduction.op == Operator::Avg && fractional),
                          Argument{CallKind::AllReduce, "op"},
                          " must be SUM for a sparse tensor, or AVG for one of floats");
  return tensor_op;
}

TensorOp Lowering::reduce(const at::Tensor& tensor, const c10d::ReduceOp& op,
                          std::int64_t root) const {
  TensorOp tensor_op = in_place(CallKind::Reduce, tensor, true, root == rank_);
  set_root(tensor_op, root, "the root (dst)");
  set_reduction(tensor_op, op);
  return tensor_op;
}

TensorOp Lowering::broadcast(const at::Tensor& tensor, std::int64_t root) const {
  TensorOp tensor_op = in_place(CallKind::Broadcast, tensor, root == rank_, root != rank_);
  set_root(tensor_op, root, "the root (src)");
  return tensor_op;
}

TensorOp Lowering::reduce_scatter(const at::Tensor& output, SplitArg input,
                                  const c10d::ReduceOp& op) const {
  constexpr CallKind kCall = CallKind::ReduceScatter;
  TensorOp tensor_op = make_op(output, {kCall, "output"});
  tensor_op.in = split_by_rank(input, {kCall, input.is_list ? "input_list" : "input"}, output);
  tensor_op.out.tensors = {output};
  check_count(output, {kCall, "output"}, tensor_op.in.counts[rank_]);
  check_writable(output, {kCall, "output"});
  set_parts(tensor_op, tensor_op.in);
  set_shapes(tensor_op, SplitArg::whole(output), input);
  set_reduction(tensor_op, op);
  return tensor_op;
}

TensorOp Lowering::all_gather(SplitArg output, const at::Tensor& input) const {
  constexpr CallKind kCall = CallKind::AllGather;
  const Argument outputs{kCall, output.is_list ? "the output tensor_list" : "output_tensor"};
  TensorOp tensor_op = make_op(input, {kCall, "the input tensor"});
  tensor_op.in.tensors = {input};
  tensor_op.out = split_by_rank(output, outputs, input);
  check_count(input, {kCall, "the input tensor"}, tensor_op.out.counts[rank_]);
  check_writable(output.tensors, outputs);
  set_parts(tensor_op, tensor_op.out);
  set_shapes(tensor_op, output, SplitArg::whole(input));
  return tensor_op;
}

TensorOp Lowering::gather(SplitArg output, const at::Tensor& input, std::int64_t root) const {
  constexpr CallKind kCall = CallKind::Gather;
  TensorOp tensor_op = make_op(input, {kCall, "tensor"});
  set_root(tensor_op, root, "the root (dst)");
  tensor_op.in = only_for(root, input);
  tensor_op.out.counts.resize(size_);
  if (root == rank_) {
    const Argument outputs{kCall, output.is_list ? "gather_list" : "output"};
    tensor_op.out = split_by_rank(output, outputs, input);
    check_count(input, {kCall, "tensor"}, tensor_op.out.counts[root]);
    check_writable(output.tensors, outputs);
  }
  set_shapes(tensor_op, root == rank_ ? output : SplitArg::list({}), SplitArg::whole(input));
  return tensor_op;
}

TensorOp Lowering::scatter(const at::Tensor& output, SplitArg input, std::int64_t root) const {
  constexpr CallKind kCall = CallKind::Scatter;
  TensorOp tensor_op = make_op(output, {kCall, "tensor"});
  set_root(tensor_op, root, "the root (src)");
  tensor_op.in.counts.resize(size_);
  tensor_op.out = only_for(root, output);
  check_writable(output, {kCall, "tensor"});
  if (root == rank_) {
    tensor_op.in = split_by_rank(input, {kCall, "scatter_list"}, output);
    check_count(output, {kCall, "tensor"}, tensor_op.in.counts[root]);
  }
  set_shapes(tensor_op, SplitArg::whole(output), root == rank_ ? input : SplitArg::list({}));
  return tensor_op;
}

TensorOp Lowering::all_to_all(SplitArg output, SplitArg input) const {
  constexpr CallKind kCall = CallKind::AllToAll;
  const Argument inputs{kCall, input.is_list ? "input_tensor_list" : "input"};
  const Argument outputs{kCall, output.is_list ? "output_tensor_list" : "output"};
  if (input.is_list) {
    check_length(input.tensors.size(), inputs, size_, "rank");
  }
  const at::Tensor& model = input.tensors[0];
  TensorOp tensor_op = make_op(model, inputs);
  tensor_op.in = split_by_rank(input, inputs, model);
  tensor_op.out = split_by_rank(output, outputs, model);
  tensor_op.signature.count = c10::sum_integers(tensor_op.in.counts);
  check_writable(output.tensors, outputs);
  UCC_SAFE_CHECK_ARGUMENT(tensor_op.in.counts[rank_] == tensor_op.out.counts[rank_], outputs,
                          " has ", tensor_op.out.counts[rank_],
                          " elements for what this rank sends to itself, but ", inputs.name,
                          " has ", tensor_op.in.counts[rank_], "; check the split sizes");
  set_shapes(tensor_op, output, input);
  return tensor_op;
}

TensorOp Lowering::send(const at::Tensor& tensor, int peer) const {
  TensorOp tensor_op = in_place(CallKind::Send, tensor, true, false);
  set_root(tensor_op, peer, "dst");
  return tensor_op;
}

TensorOp Lowering::recv(const at::Tensor& tensor, std::optional<int> peer) const {
  TensorOp tensor_op = in_place(CallKind::Recv, tensor, false, true);
  if (peer) {
    set_root(tensor_op, *peer, "src");
  }
  return tensor_op;
}

}  // namespace ucc_safe
