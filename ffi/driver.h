// The CUDA driver, and the devices that it has.
#pragma once

#include <cuda.h>

#include "library.h"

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
  MIRCUDA_IMPORT(cuKernelGetFunction);
  MIRCUDA_IMPORT(cuKernelSetAttribute);
  MIRCUDA_IMPORT(cuLaunchKernelEx);
  MIRCUDA_IMPORT(cuLibraryGetKernel);
  MIRCUDA_IMPORT(cuLibraryLoadData);
  MIRCUDA_IMPORT(cuOccupancyMaxActiveBlocksPerMultiprocessor);
  MIRCUDA_IMPORT(cuOccupancyMaxActiveClusters);
  MIRCUDA_IMPORT(cuStreamIsCapturing);
  MIRCUDA_IMPORT(cuTensorMapEncodeTiled);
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

}  // namespace mircuda
