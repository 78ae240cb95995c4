#include "runtime/handlers.h"

#include "runtime/kernel.h"
#include "runtime/staging.h"

namespace mircuda {
namespace {

namespace ffi = xla::ffi;

template <class Action>
ffi::Error report_failure(Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

// Runs before every execution, graph replays too, and before any of the program's collectives.
ffi::Error initialize(int32_t device, ffi::RemainingArgs, ffi::RemainingRets,
                      std::string_view kernel) {
  return report_failure([&] { free_retired_memory(find_kernel(kernel, device).device()); });
}

// May be captured in a CUDA graph, so it never waits for the stream or reads from the device.
ffi::Error execute(CUstream stream, int32_t device, ffi::ScratchAllocator scratch,
                   ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view text) {
  return report_failure([&] {
    const Kernel& kernel = find_kernel(text, device);
    kernel.run(stream, Buffers(kernel.description(), operands, results), scratch);
  });
}

}  // namespace
}  // namespace mircuda

XLA_FFI_DEFINE_HANDLER_SYMBOL(mircuda_initialize, mircuda::initialize,
                              xla::ffi::Ffi::BindInitialize()
                                  .Ctx<xla::ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(mircuda_execute, mircuda::execute,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<CUstream>>()
                                  .Ctx<xla::ffi::DeviceOrdinal>()
                                  .Ctx<xla::ffi::ScratchAllocator>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel"),
                              {xla::ffi::Traits::kCmdBufferCompatible});
