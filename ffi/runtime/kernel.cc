#include "runtime/kernel.h"

#include <climits>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "launch/families.h"
#include "runtime/compiler.h"
#include "runtime/staging.h"

namespace mircuda {
namespace {

constexpr int kLargestCluster = 8;  // the portable limit on sm_90

std::mutex counts_mutex;
std::map<std::string, long> counts;

void count_launch(const std::string& family, bool is_captured, int staged) {
  std::lock_guard lock(counts_mutex);
  ++counts[family];
  counts["captured"] += is_captured;
  counts["staged"] += staged;
}

}  // namespace

Kernel::Kernel(Description description, const Device& device, Variant variant)
    : family_(find_family(description.family)),
      description_(std::move(description)),
      device_(device),
      variant_(variant) {
  require(family_.needs_hopper ? device_.capability == 90 : device_.capability >= 80, "a ",
          family_.name, " kernel cannot run on this device, which is sm_", device_.capability,
          ". The program was planned for another GPU: compile it on this one.");
  UsingDevice current(device_);
  for (load(); (resident_clusters_ = count_resident_clusters()) == 0; load()) shrink_cluster();
}

void Kernel::load() {
  cluster_blocks_ = family_.cluster_size ? description_.number(family_.cluster_size) : 1;
  require(cluster_blocks_ >= 1 && cluster_blocks_ <= kLargestCluster, "a cluster must have 1 to ",
          kLargestCluster, " blocks");

  std::string cubin = find_or_compile(kernel_source(description_, variant_), device_.capability);
  shared_bytes_ = shared_bytes_of(cubin);
  require(shared_bytes_ <= device_.shared_bytes, "a ", family_.name, " kernel needs ",
          shared_bytes_, " bytes of shared memory, and the device has ", device_.shared_bytes);
  CUlibrary library;
  MIRCUDA_CUDA(cuLibraryLoadData, &library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  MIRCUDA_CUDA(cuLibraryGetKernel, &kernel_, library, entry_point(description_).c_str());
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
  require(cluster_blocks_ > 1, "the device cannot schedule one block of a ", family_.name,
          " kernel");
  int smaller = cluster_blocks_ - 1;
  while (cluster_blocks_ % smaller) --smaller;
  description_.constants[family_.cluster_size] = std::to_string(smaller);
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

void Kernel::run(CUstream stream, Buffers buffers, xla::ffi::ScratchAllocator& scratch) const {
  UsingDevice current(device_);
  std::vector<Slot*> staged = misaligned(buffers);
  Staging staging(staged, device_, stream, scratch);
  (staging.copies().count ? copying_variant() : *this).launch(stream, buffers, staging.copies());
  staging.copy_results_back();
  count_launch(description_.family, capturing_graph(stream), staged.size());
}

std::vector<Slot*> Kernel::misaligned(Buffers& buffers) const {
  std::vector<Slot*> slots;
  for (Slot& slot : buffers.slots()) {
    int offset = reinterpret_cast<uintptr_t>(slot.data) % 16;
    if (offset && offset % family_.alignment(description_, slot.name)) slots.push_back(&slot);
  }
  return slots;
}

const Kernel& Kernel::copying_variant() const {
  std::lock_guard lock(copying_mutex_);
  if (!copying_) {
    OutsideCapture outside;
    copying_ = std::make_unique<Kernel>(description_, device_, Variant::copying);
  }
  return *copying_;
}

void Kernel::launch(CUstream stream, Buffers& buffers, Copies copies) const {
  auto [clusters, arguments, rounds] = family_.prepare(*this, buffers);
  buffers.require_all_taken();
  require(clusters >= 1 && clusters <= INT_MAX / cluster_blocks_, "a grid of ", clusters,
          " clusters of ", cluster_blocks_, " blocks is outside CUDA's limits");
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config = configure(clusters * cluster_blocks_, attributes);
  config.gridDimY = rounds;
  config.hStream = stream;
  if (device_.capability >= 90 && description_.number("dependent_launch")) {
    CUlaunchAttribute& early = attributes[config.numAttrs++];
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
  }
  // The driver reads only as many parameters as the kernel has, and only as much of each.
  void* parameters[] = {std::visit([](auto& held) -> void* { return &held; }, arguments), &copies};
  MIRCUDA_CUDA(cuLaunchKernelEx, &config, function_, parameters, nullptr);
}

const Kernel& find_kernel(std::string_view text, int device_ordinal) {
  struct Entry {
    std::mutex mutex;
    std::optional<Kernel> kernel;
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Entries = std::unordered_map<std::string, Entry, Hash, std::equal_to<>>;
  // Never destroyed: XLA's threads may still be running when the process exits.
  static auto& devices = *new std::map<int, Entries>;
  static std::mutex devices_mutex;

  std::unique_lock lock(devices_mutex);
  Entries& entries = devices[device_ordinal];
  auto found = entries.find(text);
  Entry& entry = found != entries.end() ? found->second : entries[std::string(text)];
  lock.unlock();

  std::lock_guard building(entry.mutex);
  if (!entry.kernel) entry.kernel.emplace(Description(text), Device(device_ordinal));
  return *entry.kernel;
}

std::map<std::string, long> launch_counts() {
  std::lock_guard lock(counts_mutex);
  return counts;
}

}  // namespace mircuda
