// The runtime's calls on devices.
#include <cuda.h>

#include <climits>
#include <cstdio>
#include <cstring>

#include "cuda/errors.h"
#include "model/capture.h"

using namespace cudasim;

static_assert(CUDART_VERSION / 1000 == kCudaVersion / 1000, "cudasim needs the headers of CUDA 13");

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  return succeed_if(*count > 0, cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return cudaSuccess;
}

// Since CUDA 12 this opens the device's context.
cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) {
    return fail(cudaErrorInvalidDevice);
  }
  bound_device() = device;
  use_current_device();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const int device = use_current_device();
  if (Capture::forbids_synchronizing(device)) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  Stream::synchronize_device(device);
  return check_context(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = device_attribute(attribute);
  return succeed_if(is_device(device), cudaErrorInvalidDevice);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!is_device(device)) {
    return fail(cudaErrorInvalidDevice);
  }
  cudaDeviceProp& p = *properties = {};
  std::strcpy(p.name, "cudasim");
  std::memset(p.uuid.bytes, physical_id(device) + 1, sizeof p.uuid.bytes);
  p.pciBusID = physical_id(device) + 1;
  p.totalGlobalMem = kDeviceBytes;
  p.major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  p.multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  p.warpSize = device_attribute(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.maxThreadsDim[0] = p.maxThreadsDim[1] = p.maxThreadsPerBlock;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.unifiedAddressing = p.canMapHostMemory = p.concurrentKernels = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  if (!is_device(device)) {
    return fail(cudaErrorInvalidDevice);
  }
  std::snprintf(text, size, "0000:%02X:00.0", physical_id(device) + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* result) {
  cuGetProcAddress(name, function, version, flags, nullptr);
  if (result != nullptr) {
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, kCudaVersion, flags, result);
}

}  // extern "C"
