// The CUDA driver, and the devices that it has.
#pragma once

#include <cuda.h>

#include "runtime/library.h"

namespace mircuda {

struct Driver {
  Library library{"libcuda.so.1", "Running a kernel needs the NVIDIA driver."};
  MIRCUDA_IMPORT(cuCtxPopCurrent);
  MIRCUDA_IMPORT(cuCtxPushCurrent);
  MIRCUDA_IMPORT(cuDeviceGet);
  MIRCUDA_IMPORT(cuDeviceGetAttribute);
  MIRCUDA_IMPORT(cuDevicePrimaryCtxRetain);
  MIRCUDA_IMPORT(cuFuncGetAttribute);
  MIRCUDA_IMPORT(cuFuncLoad);
  MIRCUDA_IMPORT(cuGetErrorName);
  MIRCUDA_IMPORT(cuGetErrorString);
  MIRCUDA_IMPORT(cuGraphRetainUserObject);
  MIRCUDA_IMPORT(cuKernelGetFunction);
  MIRCUDA_IMPORT(cuKernelSetAttribute);
  MIRCUDA_IMPORT(cuLaunchKernelEx);
  MIRCUDA_IMPORT(cuLibraryGetKernel);
  MIRCUDA_IMPORT(cuLibraryLoadData);
  MIRCUDA_IMPORT(cuMemAlloc);
  MIRCUDA_IMPORT(cuMemFree);
  MIRCUDA_IMPORT(cuMemcpyDtoDAsync);
  MIRCUDA_IMPORT(cuMemsetD8Async);
  MIRCUDA_IMPORT(cuOccupancyMaxActiveBlocksPerMultiprocessor);
  MIRCUDA_IMPORT(cuOccupancyMaxActiveClusters);
  MIRCUDA_IMPORT(cuStreamGetCaptureInfo);
  MIRCUDA_IMPORT(cuStreamSynchronize);
  MIRCUDA_IMPORT(cuTensorMapEncodeTiled);
  MIRCUDA_IMPORT(cuThreadExchangeStreamCaptureMode);
  MIRCUDA_IMPORT(cuUserObjectCreate);
};

const Driver& driver();

// Fails with the driver's own words unless `result` is success.
void check(CUresult result, const char* call);

#define MIRCUDA_CUDA(function, ...) \
  ::mircuda::check(::mircuda::driver().function(__VA_ARGS__), #function)

struct Device {
  explicit Device(int ordinal);

  CUdevice handle;
  CUcontext context;  // the primary one, which XLA uses
  int capability;     // 90 for sm_90
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
};

// Makes a device current on this thread, for a scope.
class UsingDevice {
 public:
  explicit UsingDevice(const Device& device) { MIRCUDA_CUDA(cuCtxPushCurrent, device.context); }
  ~UsingDevice() { driver().cuCtxPopCurrent(&popped_); }
  UsingDevice(const UsingDevice&) = delete;
  UsingDevice& operator=(const UsingDevice&) = delete;

 private:
  CUcontext popped_;
};

// The graph into which a stream is being captured, if any.
CUgraph capturing_graph(CUstream stream);

// For a scope, lets a thread that is capturing make calls which are no part of its graph.
class OutsideCapture {
 public:
  OutsideCapture() { MIRCUDA_CUDA(cuThreadExchangeStreamCaptureMode, &mode_); }
  ~OutsideCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace mircuda
