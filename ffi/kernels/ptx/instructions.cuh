// Hopper's barriers, clusters and asynchronous copies: one function for each PTX instruction.
#pragma once

#include "types.cuh"

namespace mircuda {

__forceinline__ Word shared_address(const void* pointer) {
  return static_cast<Word>(__cvta_generic_to_shared(pointer));
}

// The same place in the shared memory of another block of the cluster.
__forceinline__ Word remote_address(const void* pointer, int rank) {
  Word address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// True in one lane of a converged warp, always the same one.
__forceinline__ bool elect_one() {
  Word elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// A phase completes once the expected arrivals, and the bytes that they announced, have come.
struct Barrier {
  unsigned long long state;

  __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // An arrival does not wait for the warp's loads from shared memory, and the TMA that it lets in
  // can overtake them. This one's address needs the `loaded` value, of which it adds a bit that is
  // never set. In a main loop that costs less than `finish_shared_reads`.
  __forceinline__ void arrive(float loaded) {
    Word address = shared_address(this) | __float_as_uint(__saturatef(loaded)) & 1 << 30;
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __forceinline__ void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_address(this, rank))
                 : "memory");
  }

  __forceinline__ void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Arrives when this thread's earlier `copy_async` calls have landed.
  __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  __forceinline__ void wait(Word phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(shared_address(this)),
        "r"(phase)
        : "memory");
  }
};

// Makes initialised barriers visible to TMA and to the cluster; a block or cluster barrier follows.
__forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Makes this thread's stores to shared memory visible to TMA and wgmma.
__forceinline__ void publish_shared_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same fence goes between its reads and the arrival that lets TMA overwrite what it read.
__forceinline__ void finish_shared_reads() { publish_shared_stores(); }

// The same for global memory. It also goes between another block's stores and this thread's TMA.
__forceinline__ void publish_global_stores() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

__forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// As __syncthreads, for the block's first `Threads` threads alone.
template <int Threads>
__forceinline__ void sync_first_threads() {
  asm volatile("barrier.cta.sync 1, %0;" ::"n"(Threads) : "memory");
}

// The same for this thread's warpgroup, which is one of the first two.
__forceinline__ void sync_warpgroup() {
  if (warp_index() < 4) {
    asm volatile("barrier.cta.sync 1, 128;" ::: "memory");
  } else {
    asm volatile("barrier.cta.sync 2, 128;" ::: "memory");
  }
}

// A loop that never runs, across which ptxas moves nothing. It must not be able to tell that
// `natural` is not negative.
__forceinline__ void keep_order(int natural) {
  asm volatile(
      "{ .reg .pred p; setp.lt.s32 p, %0, 0;\n"
      "again: @p nanosleep.u32 0; @p bra.uni again; }" ::"r"(natural)
      : "memory");
}

// Makes ptxas compute a value here, and not put that off until its use. It does next to nothing.
__forceinline__ void settle(Word value) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %0, -1; @p nanosleep.u32 0; }" ::"r"(value));
}

template <int Registers>
__forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

__forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Where a TMA box starts, innermost axis first. TMA reads zeros, and writes nothing, out of bounds.
struct Corner {
  int inner;
  int outer;
  int matrix;
};

// L2 eviction policies, as `createpolicy` encodes them.
enum class Reuse : unsigned long long {
  likely = 0x1000000000000000,
  never = 0x12f0000000000000,
};

__forceinline__ void tma_load(void* target, const TensorMap& map, Corner at, Barrier& barrier,
                              Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.matrix), "r"(shared_address(&barrier)),
      "l"(static_cast<unsigned long long>(reuse))
      : "memory");
}

__forceinline__ void tma_prefetch_to_l2(const TensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.inner), "r"(at.outer), "r"(at.matrix)
               : "memory");
}

// Loads into the same place, and signals the same barrier, in every block whose bit is set.
__forceinline__ void tma_multicast(void* target, const TensorMap& map, Corner at, Barrier& barrier,
                                   unsigned short blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.matrix), "r"(shared_address(&barrier)),
      "h"(blocks)
      : "memory");
}

// A run of memory, which needs no map. Its two addresses and its size are multiples of 16 bytes.
__forceinline__ void bulk_load(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

__forceinline__ void tma_store(const TensorMap& map, Corner at, const void* source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.inner), "r"(at.outer), "r"(at.matrix), "r"(shared_address(source))
      : "memory");
}

// Counts as a TMA store that has nothing to do.
__forceinline__ void skip_tma_store() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's TMA stores still read their source.
template <int Pending>
__forceinline__ void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

template <int Bytes>
__forceinline__ void copy_async(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(target)),
               "l"(source), "n"(Bytes)
               : "memory");
}

__forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__forceinline__ void prefetch_to_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// Whoever reads this value with `load_acquiring` then sees all that this thread has seen.
__forceinline__ void store_releasing(unsigned long long* target, unsigned long long value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(target), "l"(value) : "memory");
}

__forceinline__ unsigned long long load_acquiring(const unsigned long long* source) {
  unsigned long long value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
  return value;
}

// Past the multiprocessor's own cache, which has little room beside the stages.
__forceinline__ float4 load_from_l2(const float4* source) {
  float4 value;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "l"(source)
               : "memory");
  return value;
}

// The bits of `Count` elements from `index` on, which together fit a word; or zero. The load is
// volatile so that it stays well ahead of its use. Behind an `if`, each would work out its address
// afresh.
template <Type T, int Count = 1>
__forceinline__ Word load_bits(const void* array, long long index, bool is_inside = true) {
  const Bits<T>* source = static_cast<const Bits<T>*>(array) + index;
  Word word = 0;
  if constexpr (size_of(T) * Count == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                 : "+r"(word)
                 : "l"(source), "r"(int(is_inside))
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                 : "+r"(word)
                 : "l"(source), "r"(int(is_inside))
                 : "memory");
  }
  return word;
}

// The same for 16 bytes, which are read only once.
__forceinline__ void load_vector(const void* source, Word* words, bool is_inside) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words[0] = 0), "+r"(words[1] = 0), "+r"(words[2] = 0), "+r"(words[3] = 0)
      : "l"(source), "r"(int(is_inside))
      : "memory");
}

// Without the branch that an `if` would put around the work that makes the vector.
__forceinline__ void store_vector(void* target, uint4 words, bool is_inside) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          target),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(int(is_inside)));
}

// Stores 16 bytes in another block of the cluster, and counts them on that block's barrier.
__forceinline__ void send_to_block(int rank, void* target, const float* values, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(remote_address(target, rank)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
      "r"(remote_address(&barrier, rank))
      : "memory");
}

// Moves four 8-row by 16-byte matrices; lane i gives the address of row i % 8 of matrix i / 8.
__forceinline__ void store_matrices(void* row, const Word (&words)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

__forceinline__ void load_matrices(const void* row, Word* words) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// A lane gets elements 2 * (lane % 4) and the next of each matrix's column lane / 4.
__forceinline__ void load_transposed_matrices(const void* row, Word* words) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// Where TMA's swizzle puts a byte of a tile whose rows are `RowBytes` long. Permuting the 16-byte
// pieces of each row spreads a column over all banks.
template <int RowBytes>
__forceinline__ int swizzled(int row, int byte) {
  int offset = row * RowBytes + byte;
  return offset ^ (offset >> 7 & (RowBytes / 16 - 1)) << 4;
}

}  // namespace mircuda
