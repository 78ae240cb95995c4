// XLA's buffers, seen as stacks of row-major matrices.
#pragma once

#include <cuda.h>

#include <span>
#include <string_view>
#include <vector>

#include "kernels/arguments.h"
#include "runtime/description.h"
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
  int bits;

  // How many elements fill a row of a stage.
  int stage_depth() const { return kStageBits / bits; }
};

const ElementType& element_type(std::string_view name);

struct Matrices {
  void* data;
  const ElementType& type;
  int count;
  int lines;                  // the outer axis of each matrix
  int length;                 // the contiguous one
  int gap = 0;                // the elements between one line's end and the next one's start
  long long bytes_apart = 0;  // of the matrices, if each does not follow the last one's lines

  long long pitch() const { return (1ll * length + gap) * type.bits / 8; }
};

// One of a call's operands or results.
struct Slot {
  std::string_view name;
  bool is_result;
  xla::ffi::AnyBuffer buffer;
  void* data = buffer.untyped_data();  // where the kernel finds it
  bool is_taken = false;
};

// A call's buffers, by the names that its description gives them.
class Buffers {
 public:
  Buffers(const Description& description, const xla::ffi::RemainingArgs& operands,
          const xla::ffi::RemainingRets& results);

  std::span<Slot> slots() { return slots_; }
  bool has(std::string_view name) const;

  // Each must have the type that the kernel was built for, and at most three axes.
  Matrices operand(std::string_view name, std::string_view type) { return take(name, false, type); }
  Matrices result(std::string_view name, std::string_view type) { return take(name, true, type); }

  // An s32 scalar that the call may lack.
  const int* optional_number(std::string_view name);

  // The slots with this prefix, named without it, and any of the `shared` ones. Here all count as
  // taken.
  Buffers part(std::string_view prefix, std::initializer_list<std::string_view> shared);

  // To ignore a buffer would be to compute something else than what was asked for.
  void require_all_taken() const;

 private:
  Buffers() = default;
  Matrices take(std::string_view name, bool is_result, std::string_view type);

  std::vector<Slot> slots_;
};

// What one TMA instruction moves, and whether it lies swizzled in shared memory.
struct Box {
  int length;
  int lines;
  bool swizzled = true;
};

// A `load` makes L2 fetch the next block of K too, which would only delay a `stream` that is bound
// by DRAM. Neither keeps the last bits of an f32, as a `copy` for an epilogue does.
enum class Access { load, stream, copy, store };

TensorMap tensor_map(const Matrices& matrices, Box box, Access access);

// A map of one matrix as overlapping windows of 64 lines, one from each line on. cuda.h's example
// has each stride span the axis before it, but neither the driver nor TMA asks for that.
TensorMap window_map(const Matrices& matrix, Box box);

}  // namespace mircuda
