// The runtime's calls on stream capture and graphs.
#include "cuda/errors.h"
#include "model/capture.h"
#include "model/journal.h"

using namespace cudasim;

namespace {

// Only one reference is modelled, which is all that torch takes.
using UserObject = std::shared_ptr<void>;

Graph* graph_of(cudaGraph_t handle) { return reinterpret_cast<Graph*>(handle); }
cudaGraph_t handle_of(Graph* graph) { return reinterpret_cast<cudaGraph_t>(graph); }
ExecutableGraph* executable_of(cudaGraphExec_t handle) {
  return reinterpret_cast<ExecutableGraph*>(handle);
}

template <typename T>
void set_if_wanted(T* target, std::type_identity_t<T> value) {
  if (target != nullptr) {
    *target = value;
  }
}

}  // namespace

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Stream& stream = Stream::of(handle);
  if (const cudaError_t error = check_context(stream.device)) {
    return error;
  }
  if (Stream::is_special(handle)) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  if (stream.capture()) {
    return fail(cudaErrorIllegalState);
  }
  Capture::begin(stream, static_cast<Capture::Mode>(mode));
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  Stream& stream = Stream::of(handle);
  const auto capture = stream.capture();
  *graph = nullptr;
  if (!capture) {
    return fail(cudaErrorIllegalState);
  }
  if (capture->origin != &stream) {
    capture->invalidated = true;
    return fail(cudaErrorStreamCaptureUnmatched);
  }
  if (capture->mode != Capture::Mode::Relaxed && capture->thread != std::this_thread::get_id()) {
    return fail(cudaErrorStreamCaptureWrongThread);
  }
  switch (capture->end()) {
    case Capture::Ending::Invalidated: return fail(cudaErrorStreamCaptureInvalidated);
    case Capture::Ending::Unjoined: return fail(cudaErrorStreamCaptureUnjoined);
    default: *graph = handle_of(capture->graph); return check_context(stream.device);
  }
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  Stream& stream = Stream::of(handle);
  const auto capture = stream.capture();
  *status = !capture               ? cudaStreamCaptureStatusNone
            : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  set_if_wanted(id, capture ? capture->id : 0);
  set_if_wanted(graph, capture ? handle_of(capture->graph) : nullptr);
  set_if_wanted(dependencies, nullptr);
  set_if_wanted(edges, nullptr);
  set_if_wanted(count, 0);
  return check_context(stream.device);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Stream::of(stream);  // so that the journal names this call if it opens the context
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  const auto before = std::exchange(Capture::mode_of_thread(), static_cast<Capture::Mode>(*mode));
  *mode = static_cast<cudaStreamCaptureMode>(before);
  return cudaSuccess;
}

// Nodes have no handles, so they can only be counted.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = graph_of(graph)->nodes.size();
  return succeed_if(nodes == nullptr, cudaErrorNotSupported);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph_of(graph);
  return check_context(current_device());
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
  if (const cudaError_t error = check_context(use_current_device())) {
    return error;
  }
  *made = reinterpret_cast<cudaGraphExec_t>(new ExecutableGraph(*graph_of(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(made, graph, flags);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete executable_of(graph);
  return check_context(current_device());
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  Stream& stream = Stream::of(handle);
  if (const cudaError_t error = check_not_capturing(stream)) {
    return error;
  }
  note("graph_launch", {{"stream", reinterpret_cast<std::uintptr_t>(handle)}});
  executable_of(graph)->launch(stream);
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* data, cudaHostFn_t destroy,
                                 unsigned references, unsigned) {
  if (references != 1) {
    return fail(cudaErrorNotSupported);
  }
  // CUDA destroys it on a thread of its own, where the caller's locks are not held.
  *made = reinterpret_cast<cudaUserObject_t>(new UserObject(
      data, [destroy](void* unused) { start_thread("cudasim:object", [=] { destroy(unused); }); }));
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned) {
  delete reinterpret_cast<UserObject*>(object);
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  graph_of(graph)->user_objects.push_back(*reinterpret_cast<UserObject*>(object));
  return flags == cudaGraphUserObjectMove ? cudaUserObjectRelease(object, count) : cudaSuccess;
}

}  // extern "C"
