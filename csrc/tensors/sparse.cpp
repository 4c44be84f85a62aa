#include "tensors/sparse.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "tensors/staging.h"
#include "tensors/validation.h"

namespace ucc_safe {
namespace {

// A row for each entry.
struct Entries {
  at::Tensor indices;
  at::Tensor values;
};

// A StorageGuard cannot protect a sparse tensor, since the result goes into the caller's own
// tensor. So this checks that the caller has not changed it.
const at::Tensor& unchanged_tensor(const TensorOp& tensor_op) {
  const at::Tensor& tensor = tensor_op.out.tensors[0];
  TORCH_CHECK(tensor.scalar_type() == tensor_op.dtype &&
                  std::cmp_equal(tensor.numel(), tensor_op.signature.count),
              "the sparse tensor was given another dtype or size during the call");
  check_sparse(tensor, {CallKind::AllReduce, "tensor"});
  return tensor;
}

// Not coalesced first: that would round twice. Views, since store_sum() counts references.
Entries entries_of(const at::Tensor& tensor) {
  const BelowAutograd guard;
  return {tensor._indices().t().cpu(), tensor._values().alias().cpu()};
}

at::Tensor row_of(std::int64_t value) {
  const BelowAutograd guard;
  return at::full({1}, value, at::kLong);
}

// Gathers `rows[r]` rows from each rank r into a new tensor.
TensorOp make_all_gather(const TensorOp& whole, const at::Tensor& own,
                         const std::vector<std::int64_t>& rows) {
  const BelowAutograd guard;
  std::vector<std::int64_t> shape = own.sizes().vec();
  shape[0] = c10::sum_integers(rows);
  TensorOp tensor_op;
  tensor_op.signature = whole.signature;
  tensor_op.dtype = own.scalar_type();
  tensor_op.in.tensors = {own};
  tensor_op.out.tensors = {at::empty(shape, own.options())};
  for (const std::int64_t count : rows) {
    tensor_op.out.counts.push_back(count * c10::multiply_integers(own.sizes().slice(1)));
  }
  return tensor_op;
}

Task run(Guard& guard, const TensorOp& tensor_op, int rank) {
  const Staging staging(tensor_op, rank);
  co_await guard.run(staging.op());
}

void store_sum(const TensorOp& tensor_op, const Entries& all) {
  const BelowAutograd guard;
  const at::Tensor& tensor = unchanged_tensor(tensor_op);
  const at::Tensor widened = all.values.to(at::toOpMathType(tensor_op.dtype));
  at::Tensor sum = at::_sparse_coo_tensor_unsafe(all.indices.t(), widened, tensor.sizes(),
                                                 widened.options().layout(at::kSparse))
                       .coalesce();
  if (tensor_op.reduction.op == Operator::Avg) {
    sum = sum.div(tensor_op.reduction.divisor);
  }
  // `.data` and detach() give a tensor that shares these two, and copy_() only replaces them here.
  at::SparseTensorImpl& parts = sparse_parts(tensor);
  const at::Tensor indices = parts.indices();
  const at::Tensor values = parts.values();
  tensor.copy_(sum.to(tensor_op.dtype));
  if (indices.use_count() > 1 && indices.use_count() == values.use_count()) {
    indices.unsafeGetTensorImpl()->shallow_copy_from(parts.indices().getIntrusivePtr());
    values.unsafeGetTensorImpl()->shallow_copy_from(parts.values().getIntrusivePtr());
    parts.set_indices_and_values_unsafe(indices, values);
    parts.set_coalesced(true);
  }
}

}  // namespace

Task sparse_all_reduce(Guard& guard, const TensorOp& tensor_op, int rank, int size) {
  const Entries own = entries_of(unchanged_tensor(tensor_op));
  std::vector<std::int64_t> rows(size, 1);
  const TensorOp counts = make_all_gather(tensor_op, row_of(own.values.size(0)), rows);
  co_await run(guard, counts, rank);
  std::copy_n(counts.out.tensors[0].const_data_ptr<std::int64_t>(), size, rows.begin());

  const TensorOp indices = make_all_gather(tensor_op, own.indices, rows);
  co_await run(guard, indices, rank);
  const TensorOp values = make_all_gather(tensor_op, own.values, rows);
  co_await run(guard, values, rank);
  store_sum(tensor_op, {indices.out.tensors[0], values.out.tensors[0]});
}

}  // namespace ucc_safe
