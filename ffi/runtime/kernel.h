// A kernel that is compiled, loaded on one device and ready to launch.
#pragma once

#include <memory>
#include <mutex>
#include <variant>

#include "launch/buffers.h"
#include "runtime/driver.h"
#include "runtime/source.h"

namespace mircuda {

class Kernel;

// The size of a grid, and what its kernel is passed.
struct Launch {
  long long clusters;
  std::variant<FusedArguments, TwoTermArguments, PackedArguments,
               SideBySideArguments<PackedArguments, kMostSideBySide>,
               SideBySideArguments<GemmArguments, kMostSideBySide>,
               SideBySideArguments<TailedArguments, kMostSideBySide>, PortableArguments,
               QuantizeArguments, PointwiseArguments, SortArguments, SpreadArguments>
      arguments;
  int rounds = 1;  // of so many clusters each; see kernels/schedule/rounds.cuh
};

// What the runtime knows of a family of kernels. Its device code is in kernels/families/<name>.cuh.
struct Family {
  std::string_view name;
  std::string_view kernel_template;
  bool needs_hopper;
  const char* cluster_size;  // the constant that counts a cluster's blocks, if there is one
  Launch (*prepare)(const Kernel&, Buffers&);
  int (*alignment)(const Description&, std::string_view slot);
};

class Kernel {
 public:
  // Compiles if need be. Where the device cannot schedule the cluster that the description asks
  // for, this builds the kernel for the largest one that divides it and fits.
  Kernel(Description description, const Device& device, Variant variant = Variant::plain);

  const Description& description() const { return description_; }
  const Device& device() const { return device_; }
  int cluster_blocks() const { return cluster_blocks_; }

  // How many clusters the device runs at once, within `max_sms`: the size of a persistent grid.
  int resident_clusters() const { return resident_clusters_; }

  void run(CUstream stream, Buffers buffers, xla::ffi::ScratchAllocator& scratch) const;

 private:
  void load();
  int count_resident_clusters() const;
  void shrink_cluster();
  CUlaunchConfig configure(unsigned blocks, CUlaunchAttribute (&attributes)[2]) const;
  std::vector<Slot*> misaligned(Buffers& buffers) const;
  const Kernel& copying_variant() const;
  void launch(CUstream stream, Buffers& buffers, Copies copies) const;

  const Family& family_;
  Description description_;
  Device device_;
  Variant variant_;
  int shared_bytes_;
  int cluster_blocks_;
  int resident_clusters_;
  int threads_;
  CUkernel kernel_;
  CUfunction function_;
  mutable std::mutex copying_mutex_;
  mutable std::unique_ptr<Kernel> copying_;  // built when it is first needed
};

// The kernel for this text and device, built on first use and kept for the life of the process.
// Threads may call this at once; a slow build holds up only those who want the same kernel.
const Kernel& find_kernel(std::string_view text, int device_ordinal);

// What this process has launched, by family. "captured" counts launches into a CUDA graph, and
// "staged" the buffers that were copied to align them.
std::map<std::string, long> launch_counts();

}  // namespace mircuda
