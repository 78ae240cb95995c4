#include "launch/buffers.h"

#include <algorithm>
#include <bit>
#include <climits>

#include "runtime/driver.h"

namespace mircuda {
namespace {

using xla::ffi::DataType;

// TMA has no FP8 or signed 8-bit type; it only moves their bytes.
constexpr ElementType kElementTypes[] = {
    {"bf16", DataType::BF16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 16},
    {"f16", DataType::F16, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 16},
    {"f32", DataType::F32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 32},
    {"e4m3", DataType::F8E4M3FN, CU_TENSOR_MAP_DATA_TYPE_UINT8, 8},
    {"e5m2", DataType::F8E5M2, CU_TENSOR_MAP_DATA_TYPE_UINT8, 8},
    {"s8", DataType::S8, CU_TENSOR_MAP_DATA_TYPE_UINT8, 8},
    {"s32", DataType::S32, CU_TENSOR_MAP_DATA_TYPE_INT32, 32},
    {"u8", DataType::U8, CU_TENSOR_MAP_DATA_TYPE_UINT8, 8},
    {"e8m0", DataType::U8, CU_TENSOR_MAP_DATA_TYPE_UINT8, 8},
    // An element of these is a word of eight codes.
    {"u4", DataType::U32, CU_TENSOR_MAP_DATA_TYPE_UINT32, 32},
    {"e2m1", DataType::U32, CU_TENSOR_MAP_DATA_TYPE_UINT32, 32},
};

// Leaves room for a tile to overhang the edge in 32-bit arithmetic.
constexpr int64_t kLongestAxis = INT_MAX - 4095;

}  // namespace

const ElementType& element_type(std::string_view name) {
  for (const ElementType& type : kElementTypes) {
    if (type.name == name) return type;
  }
  fail("unknown element type '", name, "'");
}

Buffers::Buffers(const Description& description, const xla::ffi::RemainingArgs& operands,
                 const xla::ffi::RemainingRets& results) {
  std::vector operand_names = split(description.word("operands"), ',');
  std::vector result_names = split(description.word("results"), ',');
  require(operand_names.size() == operands.size() && result_names.size() == results.size(),
          "the call does not have one buffer for each slot that its description names");
  for (size_t i = 0; i < operands.size(); ++i) {
    slots_.push_back({operand_names[i], false, operands.get<xla::ffi::AnyBuffer>(i).value()});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    slots_.push_back({result_names[i], true, *results.get<xla::ffi::AnyBuffer>(i).value()});
  }
}

bool Buffers::has(std::string_view name) const {
  return std::ranges::find(slots_, name, &Slot::name) != slots_.end();
}

const int* Buffers::optional_number(std::string_view name) {
  return has(name) ? static_cast<const int*>(operand(name, "s32").data) : nullptr;
}

Buffers Buffers::part(std::string_view prefix, std::initializer_list<std::string_view> shared) {
  Buffers own;
  for (Slot& slot : slots_) {
    bool is_shared = std::ranges::find(shared, slot.name) != shared.end();
    if (!is_shared && !slot.name.starts_with(prefix)) continue;
    std::string_view name = is_shared ? slot.name : slot.name.substr(prefix.size());
    own.slots_.push_back({name, slot.is_result, slot.buffer, slot.data});
    slot.is_taken = true;
  }
  return own;
}

void Buffers::require_all_taken() const {
  for (const Slot& slot : slots_) {
    require(slot.is_taken, "the kernel has no use for the call's '", slot.name, "'");
  }
}

Matrices Buffers::take(std::string_view name, bool is_result, std::string_view type_name) {
  auto slot = std::ranges::find(slots_, name, &Slot::name);
  require(slot != slots_.end() && slot->is_result == is_result, "the call lacks the ",
          is_result ? "result '" : "operand '", name, "'");
  slot->is_taken = true;
  const ElementType& type = element_type(type_name);
  require(slot->buffer.element_type() == type.xla, "the call's '", name, "' is not ", type_name);
  auto shape = slot->buffer.dimensions();
  require(shape.size() <= 3, "the call's '", name, "' has more than three axes");
  int sizes[3] = {1, 1, 1};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    require(shape[axis] > 0 && shape[axis] <= kLongestAxis, "an axis of ", shape[axis],
            " elements is outside the kernels' range of 1 to ", kLongestAxis);
    sizes[3 - shape.size() + axis] = shape[axis];
  }
  return {slot->data, type, sizes[0], sizes[1], sizes[2]};
}

namespace {

// Each matrix starts `bytes_apart` after the one before.
TensorMap encode_map(const Matrices& matrices, cuuint64_t bytes_apart, Box box, Access access) {
  cuuint64_t pitch = matrices.pitch();
  require(pitch % 16 == 0 && reinterpret_cast<uintptr_t>(matrices.data) % 16 == 0,
          "TMA needs rows that start on multiples of 16 bytes, and these are ", pitch,
          " bytes long from ", matrices.data);
  cuuint64_t sizes[] = {cuuint64_t(matrices.length), cuuint64_t(matrices.lines),
                        cuuint64_t(matrices.count)};
  cuuint64_t strides[] = {pitch, bytes_apart};
  cuuint32_t box_sizes[] = {cuuint32_t(box.length), cuuint32_t(box.lines), 1};
  cuuint32_t steps[] = {1, 1, 1};

  int box_bytes = box.length * matrices.type.bits / 8;
  CUtensorMapSwizzle swizzle = !box.swizzled     ? CU_TENSOR_MAP_SWIZZLE_NONE
                               : box_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                               : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                 : CU_TENSOR_MAP_SWIZZLE_128B;
  // f32 on its way to the tensor cores is rounded to tf32 by TMA; wgmma would truncate it.
  bool is_multiplied = (access == Access::load || access == Access::stream) && box.swizzled;
  bool rounds = matrices.type.xla == DataType::F32 && is_multiplied;
  // Where rows start inside a sector, reading ahead made small products a tenth slower.
  bool reads_ahead = access != Access::stream && pitch % 32 == 0;

  CUtensorMap map;
  MIRCUDA_CUDA(
      cuTensorMapEncodeTiled, &map, rounds ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : matrices.type.tma,
      3, matrices.data, sizes, strides, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
      reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<TensorMap>(map);
}

}  // namespace

TensorMap tensor_map(const Matrices& matrices, Box box, Access access) {
  return encode_map(matrices,
                    matrices.bytes_apart ? matrices.bytes_apart : matrices.pitch() * matrices.lines,
                    box, access);
}

TensorMap window_map(const Matrices& matrix, Box box) {
  Matrices windows{matrix.data, matrix.type, matrix.lines, 64, matrix.length};
  return encode_map(windows, windows.pitch(), box, Access::load);
}

}  // namespace mircuda
