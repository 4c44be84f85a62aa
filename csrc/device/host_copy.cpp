#include "device/host_copy.h"

#include <ATen/ATen.h>
#include <ATen/SparseTensorImpl.h>

#include "tensors/staging.h"

namespace ucc_safe {
namespace {

at::SparseTensorImpl& parts_of(const at::Tensor& sparse) {
  return *static_cast<at::SparseTensorImpl*>(sparse.unsafeGetTensorImpl());
}

// Strides and conjugation are resolved on the device. torch would do some of that on the host,
// before the copy has arrived.
void download(const at::Tensor& tensor, at::Tensor& host) {
  if (tensor.is_sparse()) {
    const at::Tensor values = parts_of(tensor).values().cpu();
    host = at::_sparse_coo_tensor_unsafe(parts_of(tensor).indices().cpu(), values, tensor.sizes(),
                                         values.options().layout(at::kSparse));
  } else {
    host.copy_(
        is_plain(tensor) ? tensor : at::empty(tensor.sizes(), tensor.options()).copy_(tensor),
        /*non_blocking=*/true);
  }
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

TensorOp copy_to_host(const TensorOp& tensor_op) {
  const BelowAutograd guard;
  TensorOp host = tensor_op;
  for (TensorArgs* args : {&host.in, &host.out}) {
    for (at::Tensor& tensor : args->tensors) {
      tensor = tensor.is_sparse()
                   ? at::Tensor()
                   : at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(true));
    }
  }
  for (std::size_t i = 0; i < tensor_op.in.tensors.size(); ++i) {
    download(tensor_op.in.tensors[i], host.in.tensors[i]);
  }
  for (std::size_t i = 0; tensor_op.reads_out && i < tensor_op.out.tensors.size(); ++i) {
    download(tensor_op.out.tensors[i], host.out.tensors[i]);
  }
  return host;
}

void copy_from_host(const TensorOp& host, const TensorOp& tensor_op) {
  const BelowAutograd guard;
  for (std::size_t i = 0; tensor_op.writes_out && i < tensor_op.out.tensors.size(); ++i) {
    upload(host.out.tensors[i], tensor_op.out.tensors[i]);
  }
}

}  // namespace ucc_safe
