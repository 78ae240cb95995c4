// A kernel that is compiled, loaded on one device and ready to launch.
#pragma once

#include "buffers.h"
#include "description.h"
#include "driver.h"

namespace mircuda {

class Kernel;

// What the runtime knows of a family of kernels. Its device code is in kernels/<name>.cuh.
struct Family {
  std::string_view name;
  std::string_view kernel_template;
  bool needs_hopper;
  // The constants whose product is the number of blocks in a cluster.
  std::vector<std::string> cluster_axes;
  void (*launch)(const Kernel&, CUstream, Buffers& operands, Buffers& results);
};

class Kernel {
 public:
  // Compiles if need be. Where the device cannot schedule the cluster that the description asks
  // for, this builds the kernel for the largest one that divides it and fits.
  Kernel(const Family& family, Description description, int device_ordinal);

  const Description& description() const { return description_; }
  int cluster_blocks() const { return cluster_blocks_; }

  // How many clusters the device runs at once, within `max_sms`: the size of a persistent grid.
  int resident_clusters() const { return resident_clusters_; }

  void run(CUstream stream, Buffers operands, Buffers results) const;

  // For a family's `launch`.
  void launch(CUstream stream, long long clusters, void* arguments) const;

 private:
  void load();
  int count_resident_clusters() const;
  void shrink_cluster();
  CUlaunchConfig configure(unsigned blocks, CUlaunchAttribute (&attributes)[2]) const;

  const Family& family_;
  Description description_;
  Device device_;
  int shared_bytes_;
  int cluster_blocks_;
  int resident_clusters_;
  int threads_;
  CUkernel kernel_;
  CUfunction function_;
};

// The kernel for this text and device, built on first use and kept for the life of the process.
// Threads may call this at once; a slow build holds up only those who want the same kernel.
const Kernel& find_kernel(std::string_view text, int device_ordinal);

// What this process has launched, by family; "captured" counts launches into a CUDA graph.
std::map<std::string, long> launch_counts();

}  // namespace mircuda
