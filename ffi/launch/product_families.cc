// Launches the families of products.
#include <algorithm>
#include <climits>
#include <numeric>

#include "launch/families.h"
#include "launch/product.h"

namespace mircuda {
namespace {

// TMA is slow to fill rows past the edge with zeros, and their results are never stored.
int rows_to_load(const Side& a, int tile_m) {
  return a.k_major ? std::min(tile_m, a.rows) : tile_m;
}

FusedArguments hopper_arguments(const Description& description, const Product& product,
                                Buffers& buffers) {
  int tile_m = description.number("tile_m"), cluster_m = description.number("cluster_m");
  int tile_n = tile_columns(description);
  int loaded_rows = rows_to_load(product.a, tile_m);
  Box tokens = operand_box(product.a, loaded_rows, 1);
  Box weights = operand_box(product.b, tile_n, cluster_m);
  FusedArguments arguments =
      product_arguments(description, product, tokens, weights, Access::load, buffers);
  arguments.order =
      tile_order(product.result, tile_m * cluster_m, tile_n, description.number("band"));
  // A tile starts on a whole vector of rows, and on a whole panel, run of scales or warp of
  // columns. One that is split starts on a whole store; see SplitScheduler::owns_rows.
  bool has_runs = description.word("scaling") == "block_scaled";
  bool is_split = description.family == "split_k";
  int step = !product.b.k_major ? 64 : std::gcd(tile_n, has_runs ? 128 : is_split ? 64 : 32);
  arguments.order.last_row = round_up(std::max(product.a.rows - tile_m, 0), is_split ? 16 : 8);
  arguments.order.last_column = round_up(std::max(product.b.rows - tile_n, 0), step);
  if (arguments.residual == arguments.result) {
    // A tile that overlapped its neighbour would take that one's results for its residual.
    require(!description.number("bulk_scales"),
            "bulk scales cannot follow a tile past the last row");
    arguments.order.last_row = arguments.order.last_column = INT_MAX;
  }
  if (description.number("bulk_scales")) {
    require(arguments.a.scales.in_fours && (has_runs || arguments.b.scales.in_fours),
            "this kernel needs a scale for each row, in aligned runs of four");
  }
  if (description.number("boxed_scales")) {
    const ScaleView& scales = arguments.a.scales;
    require(
        scales.row_shift == 0 && scales.row_stride == arguments.k_blocks && scales.k_stride == 1,
        "this kernel needs each row's scales together");
    Matrices matrices{const_cast<float*>(scales.data), element_type("f32"), arguments.a.matrices,
                      arguments.a.rows, arguments.k_blocks};
    arguments.a_scales_map = tensor_map(matrices, {4, tile_m, false}, Access::load);
  }
  if (description.number("aligned_result")) {
    arguments.result_map = store_map(description, product.result);
  }
  return arguments;
}

// A wave of whole columns of a band reads the least, which outweighs a few idle multiprocessors
// unless they cost a wave.
int persistent_clusters(const TileOrder& order, int resident) {
  int most = std::min(order.tiles, resident), whole = most - most % order.band_height.value;
  return whole && ceil_div(order.tiles, whole) == ceil_div(order.tiles, most) ? whole : most;
}

GroupView take_groups(Buffers& buffers) {
  Matrices sizes = buffers.operand("sizes", "s32");
  return {static_cast<const int*>(sizes.data), buffers.optional_number("skipped"), sizes.length, 0};
}

}  // namespace

Launch prepare_hopper(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  Product product = take_product(description, buffers);
  FusedArguments arguments = hopper_arguments(description, product, buffers);
  return {persistent_clusters(arguments.order, kernel.resident_clusters()), arguments};
}

Launch prepare_split_k(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  Product product = take_product(description, buffers);
  FusedArguments arguments = hopper_arguments(description, product, buffers);
  const TileOrder& order = arguments.order;
  int tile_n = description.number("tile_n");
  int tiles = description.number("split_tiles"), helpers = description.number("helpers");
  int pieces = description.number("pieces"), blocks = description.number("piece_blocks");
  require(std::min({tiles, helpers, pieces, blocks}) >= 1 && tiles <= order.tiles &&
              1ll * pieces * blocks < arguments.k_blocks,
          "the split does not fit the product's tiles and depth");
  require(!description.number("boxed_scales") || blocks % 4 == 0,
          "a piece of the split must hold whole boxes of scales");
  Matrices sums = buffers.result("workspace", "f32");
  int warps = kernel.cluster_blocks() * description.number("tile_m") / 16;
  require(sums.lines / warps >= 1ll * tiles * pieces && sums.length == 16 * tile_n + kFlagFloats,
          "the workspace does not fit the split");

  long long clusters = 1ll * tiles + helpers;
  if (clusters <= kernel.resident_clusters()) {
    arguments.split = {divisor(tiles), pieces, blocks, helpers, static_cast<float*>(sums.data)};
  } else {
    // This device is smaller than the one that was planned for, so nothing is split.
    clusters = arguments.split.helpers = std::min(order.tiles, kernel.resident_clusters());
  }
  return {clusters, arguments};
}

Launch prepare_ragged(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  bool along_rows = description.word("ragged") == "along_rows";
  Product product = take_product(description, buffers, along_rows);
  const Side &a = product.a, &b = product.b;
  require(!buffers.has("b_index") && !description.number("fused"),
          "a ragged product reads no stack in place, and is not fused");
  FusedArguments arguments = hopper_arguments(description, product, buffers);
  GroupView& groups = arguments.groups = take_groups(buffers);
  groups.rows = along_rows ? a.rows : description.number("tokens");
  int cluster = kernel.cluster_blocks(), clusters = kernel.resident_clusters();
  if (along_rows) {
    require(a.values.count == 1 && product.result.count == 1 && b.values.count == groups.count,
            "a ragged product needs one matrix of b for each group");
    require(a.k_major, "a ragged product needs K-major tokens");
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
  return {clusters, arguments};
}

FusedArguments few_rows_arguments(const Description& description, Buffers& buffers) {
  int tile_m = description.number("tile_m"), tile_n = tile_columns(description);
  Product product = take_product(description, buffers);
  int loaded_rows = rows_to_load(product.a, tile_m), depth = product.b.values.type.stage_depth();
  Box tokens = quantizes_tokens(description) ? Box{depth, loaded_rows, false}
                                             : operand_box(product.a, loaded_rows, 1);
  Box weights = operand_box(product.b, tile_n, 1);
  FusedArguments arguments =
      product_arguments(description, product, tokens, weights, Access::stream, buffers);
  require(product.a.k_major && arguments.k_blocks >= description.number("split"),
          "the few-rows kernel needs K-major tokens and a block of K for each split");
  arguments.order = tile_order(product.result, tile_m, tile_n, INT_MAX);
  return arguments;
}

Launch prepare_few_rows(const Kernel& kernel, Buffers& buffers) {
  FusedArguments arguments = few_rows_arguments(kernel.description(), buffers);
  return {arguments.order.tiles, arguments};
}

Launch prepare_portable(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  Product product = take_product(description, buffers);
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
  return {order.tiles, arguments};
}

int few_rows_alignment(const Description&, std::string_view slot) {
  return slot == "a" || slot == "b" || slot == "up" ? 16 : 1;
}

int persistent_alignment(const Description& description, std::string_view slot) {
  if (slot == "a" || slot == "b" || slot == "up" || slot == "workspace") return 16;
  bool in_bulk = description.number("bulk_scales"), aligned = description.number("aligned_result");
  if (slot == "a_scales") return in_bulk || description.number("boxed_scales") ? 16 : 1;
  if (slot == "b_scales") return in_bulk && description.word("scaling") != "block_scaled" ? 16 : 1;
  if (slot == "result" || slot == "product" || slot == "up_product") {
    // The rows that no group has are zeroed 16 bytes at a time.
    bool clears = description.family == "ragged" && description.word("ragged") == "along_rows";
    return aligned || clears ? 16 : 1;
  }
  if (slot == "residual" && aligned) {  // read in lines if it lies as the result does, or in words
    auto bits = [&](const char* key) { return element_type(description.word(key)).bits; };
    return bits("residual") == bits("result") ? 16 : 4;
  }
  return 1;
}

int portable_alignment(const Description& description, std::string_view) {
  return description.number("tensor_cores") ? 16 : 1;
}

}  // namespace mircuda
