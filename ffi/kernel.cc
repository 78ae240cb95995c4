#include "kernel.h"

#include <climits>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "compiler.h"
#include "families.h"

namespace mircuda {
namespace {

constexpr int kLargestCluster = 8;  // the portable limit on sm_90

std::mutex counts_mutex;
std::map<std::string, long> counts;

void count_launch(const std::string& family, CUstream stream) {
  CUstreamCaptureStatus status;
  MIRCUDA_CUDA(cuStreamIsCapturing, stream, &status);
  std::lock_guard lock(counts_mutex);
  ++counts[family];
  counts["captured"] += status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace

Kernel::Kernel(const Family& family, Description description, int device_ordinal)
    : family_(family),
      description_(std::move(description)),
      device_(device_ordinal),
      shared_bytes_(description_.number("shared_bytes")) {
  require(family.needs_hopper ? device_.capability == 90 : device_.capability >= 80, "a ",
          family.name, " kernel cannot run on device ", device_ordinal, ", which is sm_",
          device_.capability, ". The program was planned for another GPU: compile it on this one.");
  require(shared_bytes_ <= device_.shared_bytes, "a ", family.name, " kernel needs ", shared_bytes_,
          " bytes of shared memory, and device ", device_ordinal, " has ", device_.shared_bytes);
  UsingDevice current(device_);
  for (load(); (resident_clusters_ = count_resident_clusters()) == 0; load()) shrink_cluster();
}

void Kernel::load() {
  cluster_blocks_ = 1;
  for (const std::string& axis : family_.cluster_axes) {
    cluster_blocks_ *= std::min(description_.number(axis), kLargestCluster + 1);
  }
  require(cluster_blocks_ >= 1 && cluster_blocks_ <= kLargestCluster, "a cluster must have 1 to ",
          kLargestCluster, " blocks");

  std::string cubin =
      find_or_compile(description_.source(family_.kernel_template), device_.capability);
  CUlibrary library;
  MIRCUDA_CUDA(cuLibraryLoadData, &library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  MIRCUDA_CUDA(cuLibraryGetKernel, &kernel_, library, description_.entry_point().c_str());
  MIRCUDA_CUDA(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes_,
               kernel_, device_.handle);
  // Left to the first launch, loading could meet a running collective and hang.
  MIRCUDA_CUDA(cuKernelGetFunction, &function_, kernel_);
  MIRCUDA_CUDA(cuFuncLoad, function_);
  MIRCUDA_CUDA(cuFuncGetAttribute, &threads_, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function_);
}

int Kernel::count_resident_clusters() const {
  int clusters;
  if (cluster_blocks_ == 1) {
    MIRCUDA_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &clusters, function_, threads_,
                 shared_bytes_);
    clusters *= device_.multiprocessors;
  } else {
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = configure(cluster_blocks_, attributes);
    MIRCUDA_CUDA(cuOccupancyMaxActiveClusters, &clusters, function_, &config);
  }
  int max_sms = description_.number("max_sms");
  return max_sms ? std::min(clusters, max_sms / cluster_blocks_) : clusters;
}

void Kernel::shrink_cluster() {
  for (const std::string& axis : family_.cluster_axes) {
    int blocks = description_.number(axis);
    for (int smaller = blocks - 1; smaller >= 1; --smaller) {
      if (blocks % smaller == 0) return description_.set_constant(axis, smaller);
    }
  }
  fail("the device cannot schedule one block of a ", family_.name, " kernel");
}

CUlaunchConfig Kernel::configure(unsigned blocks, CUlaunchAttribute (&attributes)[2]) const {
  CUlaunchConfig config{blocks,  1,          1, unsigned(threads_), 1, 1, unsigned(shared_bytes_),
                        nullptr, attributes, 0};
  if (cluster_blocks_ > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {unsigned(cluster_blocks_), 1, 1};
  }
  return config;
}

void Kernel::run(CUstream stream, Buffers operands, Buffers results) const {
  UsingDevice current(device_);
  family_.launch(*this, stream, operands, results);
}

void Kernel::launch(CUstream stream, long long clusters, void* arguments) const {
  require(clusters >= 1 && clusters <= INT_MAX / cluster_blocks_, "a grid of ", clusters,
          " clusters of ", cluster_blocks_, " blocks is outside CUDA's limits");
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config = configure(clusters * cluster_blocks_, attributes);
  config.hStream = stream;
  if (device_.capability >= 90 && description_.number("dependent_launch")) {
    CUlaunchAttribute& early = attributes[config.numAttrs++];
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
  }
  MIRCUDA_CUDA(cuLaunchKernelEx, &config, function_, &arguments, nullptr);
  count_launch(description_.family(), stream);
}

const Kernel& find_kernel(std::string_view text, int device_ordinal) {
  struct Slot {
    std::mutex mutex;
    std::optional<Kernel> kernel;
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Slots = std::unordered_map<std::string, Slot, Hash, std::equal_to<>>;
  // Never destroyed: XLA's threads may still be running when the process exits.
  static auto& devices = *new std::map<int, Slots>;
  static std::mutex devices_mutex;

  std::unique_lock lock(devices_mutex);
  Slots& slots = devices[device_ordinal];
  auto found = slots.find(text);
  Slot& slot = found != slots.end() ? found->second : slots[std::string(text)];
  lock.unlock();

  std::lock_guard building(slot.mutex);
  if (!slot.kernel) {
    Description description(text);
    slot.kernel.emplace(find_family(description.family()), description, device_ordinal);
  }
  return *slot.kernel;
}

std::map<std::string, long> launch_counts() {
  std::lock_guard lock(counts_mutex);
  return counts;
}

}  // namespace mircuda
