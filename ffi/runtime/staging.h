// Takes buffers that are less aligned than their kernel needs through aligned temporaries.
//
// XLA hands a custom call a slice of a larger buffer as a pointer into it, at any element. In a
// loop that pointer moves, and may be aligned in one step and not in the next.
//
// On a plain stream, the temporaries are XLA's scratch memory and the driver copies. In a CUDA
// graph neither will do for operands. Scratch memory would be gone before the graph runs, so the
// graph owns memory of its own. And XLA updates a graph in place as a pointer moves, which fails if
// the number of nodes changes, so the kernel's own node does the copying; see copying.cuh.
#pragma once

#include "launch/buffers.h"
#include "runtime/driver.h"

namespace mircuda {

class Staging {
 public:
  // Points each of the slots at a temporary. Unless the kernel is to copy the operands, this does.
  Staging(std::span<Slot* const> slots, const Device& device, CUstream stream,
          xla::ffi::ScratchAllocator& scratch);

  // What the kernel must copy before it starts; usually nothing.
  const Copies& copies() const { return copies_; }

  // Comes after the launch.
  void copy_results_back() const;

 private:
  std::span<Slot* const> slots_;
  CUstream stream_;
  Copies copies_{};
};

// Frees the temporaries of graphs that are gone. If there are any, this waits for the device.
void free_retired_memory(const Device& device);

}  // namespace mircuda
