#include "runtime/staging.h"

#include <algorithm>
#include <list>
#include <mutex>

namespace mircuda {
namespace {

constexpr size_t kSpacing = 256;  // temporaries start on whole lines, as XLA's buffers do

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// A graph's temporaries. They begin with a `CopyProgress`, which is zero between launches.
struct GraphMemory {
  CUdevice device;
  size_t bytes;
  CUdeviceptr start;
};

// What no graph refers to any more. Never destroyed: graphs may outlive the static objects.
struct Retired {
  std::mutex mutex;
  std::list<GraphMemory> memory;
};
Retired& retired = *new Retired;

// The driver calls this where no CUDA function may be called.
void retire(void* owned) {
  std::unique_ptr<GraphMemory> memory(static_cast<GraphMemory*>(owned));
  std::lock_guard lock(retired.mutex);
  retired.memory.push_back(*memory);
}

// Of this size, or of any if that is zero.
std::optional<GraphMemory> take_retired(const Device& device, size_t bytes) {
  std::lock_guard lock(retired.mutex);
  auto found = std::ranges::find_if(retired.memory, [&](const GraphMemory& memory) {
    return memory.device == device.handle && (!bytes || memory.bytes == bytes);
  });
  if (found == retired.memory.end()) return std::nullopt;
  GraphMemory memory = *found;
  retired.memory.erase(found);
  return memory;
}

[[noreturn]] void fail_to_allocate(size_t bytes) {
  fail("the GPU has no room for ", bytes, " bytes, to copy a slice that does not start on a ",
       "multiple of 16 bytes. Start the slice on one, and it needs no copy.");
}

GraphMemory allocate(const Device& device, size_t bytes) {
  CUdeviceptr start;
  CUresult result = driver().cuMemAlloc(&start, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) fail_to_allocate(bytes);
  check(result, "cuMemAlloc");
  MIRCUDA_CUDA(cuMemsetD8Async, start, 0, sizeof(CopyProgress), CU_STREAM_PER_THREAD);
  MIRCUDA_CUDA(cuStreamSynchronize, CU_STREAM_PER_THREAD);
  return {device.handle, bytes, start};
}

// Memory that lives as long as the graph, its clones and their launches do.
void* memory_owned_by(CUgraph graph, const Device& device, size_t bytes) {
  OutsideCapture outside;
  std::optional<GraphMemory> reused = take_retired(device, bytes);
  GraphMemory memory = reused ? *reused : allocate(device, bytes);
  CUuserObject owner;
  MIRCUDA_CUDA(cuUserObjectCreate, &owner, new GraphMemory(memory), retire, 1,
               CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  MIRCUDA_CUDA(cuGraphRetainUserObject, graph, owner, 1, CU_GRAPH_USER_OBJECT_MOVE);
  return reinterpret_cast<void*>(memory.start);
}

}  // namespace

Staging::Staging(std::span<Slot* const> slots, const Device& device, CUstream stream,
                 xla::ffi::ScratchAllocator& scratch)
    : slots_(slots), stream_(stream) {
  if (slots.empty()) return;
  size_t bytes = kSpacing;
  for (const Slot* slot : slots) bytes += round_up(slot->buffer.size_bytes(), kSpacing);
  CUgraph graph = capturing_graph(stream);
  void* memory =
      graph ? memory_owned_by(graph, device, bytes) : scratch.Allocate(bytes, 16).value_or(nullptr);
  if (!memory) fail_to_allocate(bytes);

  copies_.progress = static_cast<CopyProgress*>(memory);
  char* next = static_cast<char*>(memory) + kSpacing;
  for (Slot* slot : slots) {
    const void* original = slot->buffer.untyped_data();
    long long size = slot->buffer.size_bytes();
    slot->data = next;
    next += round_up(size, kSpacing);
    if (slot->is_result) continue;
    if (graph) {
      require(copies_.count < kMostCopies, "a kernel cannot copy so many operands");
      copies_.each[copies_.count++] = {original, slot->data, size, copies_.chunks};
      copies_.chunks += ceil_div(size, kCopyChunkBytes);
    } else {
      MIRCUDA_CUDA(cuMemcpyDtoDAsync, address(slot->data), address(original), size, stream);
    }
  }
}

void Staging::copy_results_back() const {
  for (const Slot* slot : slots_) {
    if (!slot->is_result) continue;
    MIRCUDA_CUDA(cuMemcpyDtoDAsync, address(slot->buffer.untyped_data()), address(slot->data),
                 slot->buffer.size_bytes(), stream_);
  }
}

void free_retired_memory(const Device& device) {
  while (std::optional<GraphMemory> memory = take_retired(device, 0)) {
    UsingDevice current(device);
    MIRCUDA_CUDA(cuMemFree, memory->start);
  }
}

}  // namespace mircuda
