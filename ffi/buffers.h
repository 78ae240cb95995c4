// XLA's buffers, seen as stacks of row-major matrices.
#pragma once

#include <cuda.h>

#include <string_view>
#include <vector>

#include "kernels/arguments.h"
#include "xla/ffi/api/ffi.h"

namespace mircuda {

constexpr long long ceil_div(long long value, long long step) { return (value + step - 1) / step; }

constexpr long long round_up(long long value, long long step) {
  return ceil_div(value, step) * step;
}

struct ElementType {
  std::string_view name;  // as descriptions and kernels spell it
  xla::ffi::DataType xla;
  CUtensorMapDataType tma;
  int bytes;
};

const ElementType& element_type(std::string_view name);

struct Matrices {
  void* data;
  const ElementType& type;
  int count;
  int lines;   // the outer axis of each matrix
  int length;  // the contiguous one

  long long pitch() const { return 1ll * length * type.bytes; }
};

// Hands out a call's operands, or its results, in order. Each must have the type that the kernel
// was built for and at most three axes.
class Buffers {
 public:
  explicit Buffers(const xla::ffi::RemainingArgs& operands);
  explicit Buffers(const xla::ffi::RemainingRets& results);

  Matrices next(std::string_view type);

 private:
  std::vector<xla::ffi::AnyBuffer> buffers_;
  size_t taken_ = 0;
};

// What one TMA instruction moves, and whether it lies swizzled in shared memory.
struct Box {
  int length;
  int lines;
  bool swizzled = true;
};

// A `load` makes L2 fetch the next block of K too, which would only delay a `stream` that is bound
// by DRAM.
enum class Access { load, stream, store };

TensorMap tensor_map(const Matrices& matrices, Box box, Access access);

// A map of one matrix as overlapping windows of 64 lines, one from each line on. cuda.h's example
// has each stride span the axis before it, but neither the driver nor TMA asks for that.
TensorMap window_map(const Matrices& matrix, Box box);

}  // namespace mircuda
