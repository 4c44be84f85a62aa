#include "tensors/sparse.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "tensors/staging.h"

namespace ucc_safe {
namespace {

// A row for each entry.
struct Entries {
  at::Tensor indices;
  at::Tensor values;
};

// Custody cannot cover it, since the result goes into the caller's own tensor.
const at::Tensor& unchanged_tensor(const Step& step) {
  const at::Tensor& tensor = step.out.tensors[0];
  TORCH_CHECK(
      tensor.scalar_type() == step.dtype && std::cmp_equal(tensor.numel(), step.signature.count),
      "the sparse tensor was given another dtype or size during the call");
  return tensor;
}

// Not coalesced first: that would round twice.
Entries entries_of(const at::Tensor& tensor) {
  const BelowAutograd guard;
  return {tensor._indices().t().cpu(), tensor._values().cpu()};
}

at::Tensor row_of(std::int64_t value) {
  const BelowAutograd guard;
  return at::full({1}, value, at::kLong);
}

// Gathers `rows[r]` rows from each rank r into a new tensor.
Step gathering(const Step& whole, const at::Tensor& own, const std::vector<std::int64_t>& rows) {
  const BelowAutograd guard;
  std::vector<std::int64_t> shape = own.sizes().vec();
  shape[0] = c10::sum_integers(rows);
  Step step;
  step.signature = whole.signature;
  step.dtype = own.scalar_type();
  step.in.tensors = {own};
  step.out.tensors = {at::empty(shape, own.options())};
  for (const std::int64_t count : rows) {
    step.out.counts.push_back(count * c10::multiply_integers(own.sizes().slice(1)));
  }
  return step;
}

Task run(Collectives& collectives, const Step& step, int rank) {
  const Staging staging(step, rank);
  co_await collectives.run(staging.op());
}

void store_sum(const Step& step, const Entries& all) {
  const BelowAutograd guard;
  const at::Tensor& tensor = unchanged_tensor(step);
  const at::Tensor wide = all.values.to(at::toOpMathType(step.dtype));
  at::Tensor sum = at::_sparse_coo_tensor_unsafe(all.indices.t(), wide, tensor.sizes(),
                                                 wide.options().layout(at::kSparse))
                       .coalesce();
  if (step.reduction.op == Operator::Avg) {
    sum = sum.div(step.reduction.divisor);
  }
  tensor.copy_(sum.to(step.dtype));
}

}  // namespace

Task sparse_all_reduce(Collectives& collectives, const Step& step, int rank, int size) {
  const Entries own = entries_of(unchanged_tensor(step));
  std::vector<std::int64_t> rows(size, 1);
  const Step counts = gathering(step, row_of(own.values.size(0)), rows);
  co_await run(collectives, counts, rank);
  std::copy_n(counts.out.tensors[0].const_data_ptr<std::int64_t>(), size, rows.begin());

  const Step indices = gathering(step, own.indices, rows);
  co_await run(collectives, indices, rank);
  const Step values = gathering(step, own.values, rows);
  co_await run(collectives, values, rank);
  store_sum(step, {indices.out.tensors[0], values.out.tensors[0]});
}

}  // namespace ucc_safe
