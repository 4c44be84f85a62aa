#include "backend/device/host_copy.h"

#include <ATen/ATen.h>
#include <ATen/SparseTensorImpl.h>

#include "backend/staging.h"

namespace ucc_safe {
namespace {

at::SparseTensorImpl& parts_of(const at::Tensor& sparse) {
  return *static_cast<at::SparseTensorImpl*>(sparse.unsafeGetTensorImpl());
}

// Strides and conjugation are resolved on the device. torch would do some of that on the host,
// before the copy has arrived.
at::Tensor download(const at::Tensor& tensor, bool reads) {
  if (tensor.is_sparse()) {
    const at::Tensor values = parts_of(tensor).values().cpu();
    return at::_sparse_coo_tensor_unsafe(parts_of(tensor).indices().cpu(), values, tensor.sizes(),
                                         values.options().layout(at::kSparse));
  }
  at::Tensor host = at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(true));
  if (reads) {
    host.copy_(
        is_plain(tensor) ? tensor : at::empty(tensor.sizes(), tensor.options()).copy_(tensor),
        /*non_blocking=*/true);
  }
  return host;
}

void upload(const at::Tensor& host, const at::Tensor& tensor) {
  if (tensor.is_sparse()) {
    parts_of(tensor).set_indices_and_values_unsafe(parts_of(host).indices().to(tensor.device()),
                                                   parts_of(host).values().to(tensor.device()));
    parts_of(tensor).set_coalesced(parts_of(host).coalesced());
  } else if (is_plain(tensor)) {
    tensor.copy_(host, /*non_blocking=*/true);
  } else {
    tensor.copy_(at::empty(tensor.sizes(), tensor.options()).copy_(host, /*non_blocking=*/true));
  }
}

}  // namespace

Step copy_to_host(const Step& step) {
  const BelowAutograd guard;
  Step host = step;
  for (at::Tensor& tensor : host.in.tensors) {
    tensor = download(tensor, true);
  }
  for (at::Tensor& tensor : host.out.tensors) {
    tensor = download(tensor, step.reads_out);
  }
  return host;
}

void copy_from_host(const Step& host, const Step& step) {
  const BelowAutograd guard;
  for (std::size_t i = 0; step.writes_out && i < step.out.tensors.size(); ++i) {
    upload(host.out.tensors[i], step.out.tensors[i]);
  }
}

}  // namespace ucc_safe
