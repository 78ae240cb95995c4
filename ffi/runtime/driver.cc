#include "runtime/driver.h"

namespace mircuda {

const Driver& driver() {
  static const Driver instance;
  return instance;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char *name = nullptr, *meaning = nullptr;
  driver().cuGetErrorName(result, &name);
  driver().cuGetErrorString(result, &meaning);
  if (!name || !meaning) fail(call, " failed with CUDA error ", result);
  fail(call, " failed with ", name, ": ", meaning);
}

Device::Device(int ordinal) {
  MIRCUDA_CUDA(cuDeviceGet, &handle, ordinal);
  MIRCUDA_CUDA(cuDevicePrimaryCtxRetain, &context, handle);
  auto attribute = [&](CUdevice_attribute which) {
    int value;
    MIRCUDA_CUDA(cuDeviceGetAttribute, &value, which, handle);
    return value;
  };
  capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
               attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
}

CUgraph capturing_graph(CUstream stream) {
  CUstreamCaptureStatus status;
  CUgraph graph = nullptr;
  MIRCUDA_CUDA(cuStreamGetCaptureInfo, stream, &status, nullptr, &graph, nullptr, nullptr, nullptr);
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? graph : nullptr;
}

}  // namespace mircuda
