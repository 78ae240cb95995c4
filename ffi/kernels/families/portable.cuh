// The portable product: a CUTLASS 2.x GEMM, for any GPU from sm_80 on. With `tensor_cores` off it
// is true f32 arithmetic, on rows of any alignment.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>
#include <cutlass/numeric_types.h>

#include "types.cuh"

namespace mircuda {

template <Type T>
using CutlassType =
    Choose<T == bf16, cutlass::bfloat16_t, Choose<T == f16, cutlass::half_t, float>>;

// Batch, row and column all come from the grid's x axis: the other two end at 65535. Rows run
// fastest, in bands of eight, so that the blocks in flight share operands in L2.
struct FlatGrid {
  static int get_log_tile(cutlass::gemm::GemmCoord) { return 0; }

  // CUTLASS asks with nothing but its `log_tile`, so the kernel leaves the tile here.
  static __forceinline__ int2& tile() {
    __shared__ int2 position;
    return position;
  }

  static __forceinline__ cutlass::gemm::GemmCoord get_tile_offset(int) {
    return {tile().x, tile().y, 0};
  }
};

template <class Config>
struct Portable {
  using Arguments = PortableArguments;
  using Input = CutlassType<Config::a>;
  using Result = CutlassType<Config::result>;
  static_assert(Config::a == Config::b);
  using Rows = cutlass::layout::RowMajor;
  using Columns = cutlass::layout::ColumnMajor;
  template <int M, int N, int K>
  using Shape = cutlass::gemm::GemmShape<M, N, K>;

  static constexpr bool kTensorCores = Config::tensor_cores;
  static constexpr int kAlignment = kTensorCores ? 16 / sizeof(Input) : 1;
  static constexpr int kResultAlignment = kTensorCores ? 16 / sizeof(Result) : 1;

  using Gemm = typename cutlass::gemm::kernel::DefaultGemm<
      Input, Choose<Config::a_k_major, Rows, Columns>, kAlignment, Input,
      Choose<Config::b_k_major, Columns, Rows>, kAlignment, Result, Rows, float,
      Choose<kTensorCores, cutlass::arch::OpClassTensorOp, cutlass::arch::OpClassSimt>,
      Choose<kTensorCores, cutlass::arch::Sm80, cutlass::arch::Sm50>,
      Shape<Config::tile_m, Config::tile_n, Config::tile_k>,
      Shape<Config::warp_m, Config::warp_n, Config::tile_k>,
      Choose<kTensorCores, Shape<16, 8, 32 / sizeof(Input)>, Shape<1, 1, 1>>,
      cutlass::epilogue::thread::LinearCombination<Result, kResultAlignment, float, float,
                                                   cutlass::epilogue::thread::ScaleType::Nothing>,
      FlatGrid, Config::stages, false, cutlass::arch::OpMultiplyAdd>::GemmKernel;
  using Storage = typename Gemm::SharedStorage;

  static constexpr int kThreads = Gemm::kThreadCount;
  static constexpr int kMinBlocks = 1;

  static __forceinline__ void run(const Arguments& arguments, Byte* shared) {
    int m = arguments.m, n = arguments.n;
    int rows = ceil_div(m, Config::tile_m), columns = ceil_div(n, Config::tile_n);
    int batch = blockIdx.x / (rows * columns), index = blockIdx.x % (rows * columns);
    if (threadIdx.x == 0) {
      int first_row = index / columns / 8 * 8, in_band = index - first_row * columns;
      int height = min(8, rows - first_row);
      FlatGrid::tile() = {first_row + in_band % height, in_band / height};
    }
    __syncthreads();
    wait_for_previous_kernel();

    auto* a =
        static_cast<Input*>(const_cast<void*>(arguments.a)) + batch * arguments.a_batch_stride;
    auto* b =
        static_cast<Input*>(const_cast<void*>(arguments.b)) + batch * arguments.b_batch_stride;
    auto* result = static_cast<Result*>(arguments.result) + static_cast<long long>(batch) * m * n;
    typename Gemm::Params params({m, n, arguments.k}, {rows, columns, 1}, {a, arguments.a_pitch},
                                 {b, arguments.b_pitch}, {result, n}, {result, n});
    Gemm()(params, *reinterpret_cast<Storage*>(shared));
  }
};

}  // namespace mircuda
