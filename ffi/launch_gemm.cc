// The arguments of the families of products.
#include <bit>
#include <climits>

#include "families.h"

namespace mircuda {
namespace {

constexpr int kBlockBytes = 128;

// One side of a product. Its buffer may be padded beyond the `rows` that the result has.
struct Side {
  Matrices values;
  bool k_major;
  int rows;

  int depth() const { return k_major ? values.length : values.lines; }
};

// The buffers that every product has.
struct Product {
  Matrices result;
  Side a;
  Side b;

  int depth() const { return std::min(a.depth(), b.depth()); }
};

Product take_product(const Description& description, Buffers& operands, Buffers& results,
                     bool b_is_a_stack = false) {
  Matrices result = results.next(description.word("result"));
  auto take_side = [&](const std::string& name, int rows, bool any_count) {
    Side side{operands.next(description.word(name)), bool(description.number(name + "_k_major")),
              rows};
    int count = side.values.count;
    require((side.k_major ? side.values.lines : side.values.length) >= rows &&
                (any_count || count == 1 || count == result.count),
            "operand ", name, " does not fit the result's shape");
    return side;
  };
  return {result, take_side("a", result.lines, false),
          take_side("b", result.length, b_is_a_stack || description.number("indexed"))};
}

Divisor divisor(unsigned value) {
  unsigned shift = std::bit_width(value - 1);
  return {value, unsigned((((1ull << shift) - value) << 32) / value + 1), shift};
}

TileOrder tile_order(const Matrices& result, int tile_m, int tile_n, int band) {
  long long rows = ceil_div(result.lines, tile_m), columns = ceil_div(result.length, tile_n);
  require(rows * columns <= (INT_MAX / 2) / result.count, "the product has too many tiles");
  int height = std::clamp<long long>(band, 1, rows);
  return {int(rows * columns * result.count),
          int(columns),
          divisor(rows * columns),
          divisor(height * columns),
          divisor(height),
          divisor(rows % height ? rows % height : height),
          int(rows / height)};
}

ScaleView take_scales(const Description& description, const std::string& name, const Side& side,
                      int k_blocks, Buffers& operands) {
  Matrices scales = operands.next("f32");
  bool k_major = description.number(name + "_scales_k_major");
  int shift = description.number(name + "_scale_rows") == 128 ? 7 : 0;
  int rows = k_major ? scales.lines : scales.length,
      blocks = k_major ? scales.length : scales.lines;
  require((rows == 1 || rows == ceil_div(side.rows, 1 << shift)) &&
              (blocks == 1 || blocks == k_blocks) && scales.count == side.values.count &&
              1ll * rows * blocks <= INT_MAX / scales.count,
          "the scales of operand ", name, " do not fit its shape");
  int row_stride = rows == 1 ? 0 : k_major ? blocks : 1;
  int k_stride = blocks == 1 ? 0 : k_major ? 1 : rows;
  bool in_fours = row_stride == 1 && shift == 0 && rows % 4 == 0 &&
                  reinterpret_cast<uintptr_t>(scales.data) % 16 == 0;
  return {
      static_cast<const float*>(scales.data), rows * blocks, row_stride, k_stride, shift, in_fours};
}

// The box of one of `sharers` blocks that load a tile together; see OperandTile::load.
Box operand_box(const Side& side, int tile_rows, int sharers) {
  return {kBlockBytes / side.values.type.bytes, (side.k_major ? tile_rows : 64) / sharers};
}

HeadStart head_start(const Description& description, const Product& product,
                     const GemmArguments& arguments) {
  auto if_small = [](const void* data, long long size) {
    constexpr long long kSmall = 2 << 20;
    return ByteRange{static_cast<const unsigned char*>(data), size <= kSmall ? unsigned(size) : 0};
  };
  auto scales = [&](const OperandView& operand) {
    return if_small(operand.scales.data, 4ll * operand.scales.batch_stride * operand.matrices);
  };
  const Matrices &a = product.a.values, &b = product.b.values;
  int blocks = std::min(description.number("head_start"), kMostHeadStartBlocks);
  return {
      {if_small(a.data, a.pitch() * a.lines * a.count), scales(arguments.a), scales(arguments.b)},
      static_cast<const unsigned char*>(b.data),
      b.pitch(),
      b.lines,
      arguments.b.matrix ? 0 : blocks};
}

// Everything but the tile order and the result's map.
GemmArguments gemm_arguments(const Description& description, const Product& product, Box a_box,
                             Box b_box, Access access, bool a_has_scales, Buffers& operands) {
  GemmArguments arguments{};
  const Matrices& b = product.b.values;
  arguments.a_map = tensor_map(product.a.values, a_box, access);
  arguments.b_map = tensor_map(b, b_box, access);
  arguments.result = product.result.data;
  arguments.k_blocks = ceil_div(product.depth(), kBlockBytes / b.type.bytes);
  auto fill = [&](OperandView& view, const char* name, const Side& side, bool scaled) {
    view.rows = side.rows;
    view.matrices = side.values.count;
    if (scaled) view.scales = take_scales(description, name, side, arguments.k_blocks, operands);
  };
  bool scaled = description.word("scaling") != "unscaled";
  fill(arguments.a, "a", product.a, scaled && a_has_scales);
  fill(arguments.b, "b", product.b, scaled);
  if (description.number("indexed")) {
    arguments.b.matrix = static_cast<const int*>(operands.next("s32").data);
  }
  arguments.head_start = head_start(description, product, arguments);
  return arguments;
}

GemmArguments hopper_arguments(const Description& description, const Product& product,
                               Buffers& operands) {
  int tile_m = description.number("tile_m"), cluster_m = description.number("cluster_m");
  int tile_n = description.number("tile_n"), cluster_n = description.number("cluster_n");
  GemmArguments arguments =
      gemm_arguments(description, product, operand_box(product.a, tile_m, cluster_n),
                     operand_box(product.b, tile_n, cluster_m), Access::load, true, operands);
  arguments.order = tile_order(product.result, tile_m * cluster_m, tile_n * cluster_n,
                               description.number("band"));
  if (description.number("aligned_result")) {
    int bytes = product.result.type.bytes;
    Box chunk{(tile_n * bytes % 128 == 0 ? 128 : 64) / bytes, 16};  // see StoreEpilogue
    arguments.result_map = tensor_map(product.result, chunk, Access::store);
  }
  return arguments;
}

GroupView take_groups(const Description& description, Buffers& operands) {
  Matrices sizes = operands.next("s32");
  const void* skipped = description.number("skips") ? operands.next("s32").data : nullptr;
  return {static_cast<const int*>(sizes.data), static_cast<const int*>(skipped), sizes.length, 0};
}

}  // namespace

void launch_hopper(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results) {
  const Description& description = kernel.description();
  GemmArguments arguments =
      hopper_arguments(description, take_product(description, operands, results), operands);
  kernel.launch(stream, std::min(arguments.order.tiles, kernel.resident_clusters()), &arguments);
}

void launch_ragged(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results) {
  const Description& description = kernel.description();
  bool along_rows = description.word("ragged") == "along_rows";
  Product product = take_product(description, operands, results, along_rows);
  const Side &a = product.a, &b = product.b;
  GemmArguments arguments = hopper_arguments(description, product, operands);
  GroupView& groups = arguments.groups = take_groups(description, operands);
  groups.rows = along_rows ? a.rows : description.number("tokens");
  int cluster = kernel.cluster_blocks(), clusters = kernel.resident_clusters();
  if (along_rows) {
    require(a.values.count == 1 && product.result.count == 1 && b.values.count == groups.count,
            "a ragged product needs one matrix of b for each group");
    long long rows = ceil_div(a.rows, description.number("tile_m")) + groups.count;
    require(rows * arguments.order.columns <= INT_MAX / 2, "the product has too many tiles");
    arguments.order.band_height = divisor(std::max(1, description.number("band") * cluster));
  } else {
    // The most that padding each group to 128 tokens can take.
    long long filled = std::min(groups.count, groups.rows);
    long long padded = (groups.rows + 127 * filled) / 128 * 128;
    require(a.values.count == 1 && b.values.count == 1 && product.result.count == groups.count &&
                a.k_major == b.k_major && product.depth() == (a.k_major ? padded : groups.rows),
            "the operands of a ragged contraction do not fit its groups");
    if (!a.k_major) {
      arguments.a_map = window_map(a.values, operand_box(a, 0, 1));
      arguments.b_map = window_map(b.values, operand_box(b, 0, cluster));
    }
    clusters = std::min(clusters, arguments.order.tiles);
  }
  kernel.launch(stream, clusters, &arguments);
}

void launch_few_rows(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results) {
  const Description& description = kernel.description();
  int tile_m = description.number("tile_m"), tile_n = description.number("tile_n");
  bool quantizes = description.word("a") != description.word("a_storage");
  Product product = take_product(description, operands, results);
  Box tokens = quantizes ? Box{128, tile_m, false} : operand_box(product.a, tile_m, 1);
  GemmArguments arguments =
      gemm_arguments(description, product, tokens, operand_box(product.b, tile_n, 1),
                     Access::stream, !quantizes, operands);
  require(product.a.k_major && arguments.k_blocks >= kernel.cluster_blocks(),
          "the few-rows kernel needs K-major tokens and a block of K for each split");
  arguments.order = tile_order(product.result, tile_m, tile_n, INT_MAX);
  kernel.launch(stream, arguments.order.tiles, &arguments);
}

void launch_portable(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results) {
  const Description& description = kernel.description();
  Product product = take_product(description, operands, results);
  const Matrices &a = product.a.values, &b = product.b.values, &result = product.result;
  if (description.number("tensor_cores")) {
    for (const Matrices* matrices : {&a, &b, &result}) {
      require(matrices->pitch() % 16 == 0,
              "the portable tensor-core kernels need rows that are multiples of 16 bytes");
    }
  }
  auto batch_stride = [](const Matrices& m) { return m.count == 1 ? 0 : 1ll * m.lines * m.length; };
  PortableArguments arguments{a.data,   b.data,   result.data,  batch_stride(a), batch_stride(b),
                              a.length, b.length, result.lines, result.length,   product.depth()};
  TileOrder order =
      tile_order(result, description.number("tile_m"), description.number("tile_n"), 1);
  kernel.launch(stream, order.tiles, &arguments);
}

}  // namespace mircuda
