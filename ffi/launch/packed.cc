// Launches the families of products whose weights are decoded in registers.
#include <algorithm>
#include <climits>

#include "launch/families.h"
#include "launch/product.h"
#include "runtime/error.h"

namespace mircuda {
namespace {

// Four-bit codes come in words.
bool has_nibbles(const Description& description) {
  return element_type(description.word("b")).xla == xla::ffi::DataType::U32;
}

int codes_per_element(const Description& description) { return has_nibbles(description) ? 8 : 1; }

// A 4-bit weight's scales or zero points, [matrices, groups, N or more].
TensorMap take_by_groups(const Description& description, const std::string& slot,
                         std::string_view type, const OperandView& weight, long long depth,
                         ByteRange& prefetched, Buffers& buffers) {
  Matrices array = buffers.operand(slot, type);
  int group = description.number("group");
  require(array.count == weight.matrices && array.length >= weight.rows &&
              array.lines == (group ? ceil_div(depth, group) : 1),
          "the call's '", slot, "' does not have a value for each group of each channel");
  int in_a_stage = group ? std::max(description.number("depth") / group, 1) : 1;
  prefetched = if_small(array.data, array.pitch() * array.lines * array.count);
  return tensor_map(array, {tile_columns(description), in_a_stage, false}, Access::stream);
}

// The scales, and whatever else the weight in the slot `name` has beside its codes.
void take_factors(const Description& description, const std::string& name, const Side& b,
                  long long depth, PackedArguments& arguments, Buffers& buffers) {
  bool is_up = name == "up";
  OperandView& view = is_up ? arguments.up : arguments.b;
  ByteRange* prefetched = (is_up ? arguments.up_head_start : arguments.head_start).small_arrays;
  if (!has_nibbles(description)) {
    Side side = b;
    side.values.count = view.matrices;
    int blocks = description.number("group") ? ceil_div(depth, 128) : 1;
    const ScaleView &like = arguments.b.scales,
                    &own = view.scales = take_scales(description, name, side, blocks, buffers);
    require(own.batch_stride == like.batch_stride && own.row_stride == like.row_stride &&
                own.k_stride == like.k_stride,
            "the scales of a gated layer's two weights differ in shape");
    prefetched[1] = if_small(own.data, 4ll * own.batch_stride * view.matrices);
    return;
  }
  PackingView& packing = arguments.packing[is_up];
  packing.scales_map = take_by_groups(description, name + "_scales", description.word("b_scales"),
                                      view, depth, prefetched[1], buffers);
  if (description.number("zero_points")) {
    packing.zeros_map =
        take_by_groups(description, name + "_zeros", "u8", view, depth, prefetched[2], buffers);
  }
  if (buffers.has(name + "_tensor_scales")) {
    Matrices scales = buffers.operand(name + "_tensor_scales", "f32");
    require(scales.count == 1 && scales.lines == 1 && scales.length == view.matrices, "operand ",
            name, " needs one tensor scale for each matrix");
    packing.tensor_scales = static_cast<const float*>(scales.data);
  }
}

// Everything but the tile order.
PackedArguments packed_arguments(const Description& description, const Product& product,
                                 Buffers& buffers) {
  const Side &a = product.a, &b = product.b;
  const Matrices& result = product.result;
  bool is_plain = b.values.type.xla == xla::ffi::DataType::F32;
  require(a.k_major && b.k_major != is_plain,
          "a packed product needs K-major tokens and codes, or f32 weights that are not K-major");
  int tile_m = description.number("tile_m"), sharers = description.number("cluster_n");
  int stage_depth = description.number("depth"), codes = codes_per_element(description);
  Box tokens = operand_box(a, sharers > 1 ? tile_m : std::min(tile_m, a.rows), sharers);
  Box weights =
      is_plain ? Box{32, stage_depth} : Box{stage_depth / codes, tile_columns(description)};
  Access access = description.number("streams") ? Access::stream : Access::load;
  PackedArguments arguments{
      product_arguments(description, product, tokens, weights, access, buffers), {}, 0};
  long long depth = std::min<long long>(a.depth(), 1ll * b.depth() * codes);
  require(!has_nibbles(description) || a.depth() == 1ll * b.depth() * codes,
          "the tokens and the packed weights differ in depth");
  arguments.a_bytes *= sharers;
  arguments.k_blocks = ceil_div(depth, stage_depth);
  if (a.values.type.bits == 8) {
    int blocks = description.number("token_blocks") ? ceil_div(depth, 128) : 1;
    arguments.a.scales = take_scales(description, "a", a, blocks, buffers);
    arguments.last_token_block = blocks - 1;
  }
  if (!is_plain) {
    take_factors(description, "b", b, depth, arguments, buffers);
    if (description.number("gated")) take_factors(description, "up", b, depth, arguments, buffers);
  }

  require(!description.number("aligned_result") || result.pitch() % 16 == 0,
          "the result's rows are not multiples of 16 bytes");
  if (description.number("line_stores")) {
    Matrices stored = result;
    if (description.number("fused")) stored.data = arguments.tail.outputs[0].data;
    Box lines{description.number("gated") ? 32 : 64, 16};
    arguments.result_map = tensor_map(stored, lines, Access::store);
  }
  return arguments;
}

}  // namespace

Launch prepare_packed(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  Product product = take_product(description, buffers);
  PackedArguments arguments = packed_arguments(description, product, buffers);
  int tile_m = description.number("tile_m"), columns = tile_columns(description);
  Matrices transposed = product.result;
  std::swap(transposed.lines, transposed.length);
  TileOrder& order = arguments.order =
      tile_order(transposed, columns * kernel.cluster_blocks(), tile_m, description.number("band"));
  // A tile that overlapped its neighbour would take that one's results for its input.
  auto in_place = [&](const TailOutputView& output) { return is_in_place(arguments.tail, output); };
  if (std::ranges::none_of(arguments.tail.outputs, in_place)) {
    order.last_row = round_up(std::max(product.b.rows - columns, 0), 16);
    order.last_column = std::max(product.a.rows - tile_m, 0);
  }
  int clusters = std::min(order.tiles, kernel.resident_clusters());
  return {clusters, arguments, rounds_of(description, order.tiles, clusters)};
}

PackedArguments packed_few_rows_arguments(const Description& description, Buffers& buffers) {
  Product product = take_product(description, buffers);
  PackedArguments arguments = packed_arguments(description, product, buffers);
  require(arguments.k_blocks >= description.number("split"), "each split needs a stage of K");
  arguments.order =
      tile_order(product.result, description.number("tile_m"), tile_columns(description), INT_MAX);
  return arguments;
}

Launch prepare_packed_few_rows(const Kernel& kernel, Buffers& buffers) {
  PackedArguments arguments = packed_few_rows_arguments(kernel.description(), buffers);
  return {arguments.order.tiles, arguments};
}

Launch prepare_packed_ragged(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  Product product = take_product(description, buffers, true);
  require(!buffers.has("b_index") && !buffers.has("up_index"),
          "a ragged product reads no stack in place");
  PackedArguments arguments = packed_arguments(description, product, buffers);
  GroupView& groups = arguments.groups = take_groups(buffers);
  groups.rows = product.a.rows;
  require(product.a.values.count == 1 && product.result.count == 1 &&
              product.b.values.count == groups.count,
          "a ragged product needs one matrix of b for each group");
  int tile_m = description.number("tile_m");
  arguments.order = tile_order(product.result, tile_m, tile_columns(description), 1);
  long long rows = ceil_div(groups.rows, tile_m) + groups.count + 2;
  require(rows * arguments.order.columns <= INT_MAX / 2, "the product has too many tiles");
  arguments.order.band_height = divisor(std::max(1, description.number("band")));
  int clusters = kernel.resident_clusters();
  return {clusters, arguments, rounds_of(description, rows * arguments.order.columns, clusters)};
}

int packed_alignment(const Description& description, std::string_view slot) {
  if (slot == "a" || slot == "b" || slot == "up" || slot.ends_with("_zeros")) return 16;
  if (slot == "b_scales" || slot == "up_scales") return has_nibbles(description) ? 16 : 1;
  if (slot != "result" && !slot.starts_with("output")) return 1;
  // The rows that no group has are zeroed 16 bytes at a time.
  bool clears = description.family == "packed_ragged" && slot == "result";
  return description.number("aligned_result") || clears ? 16 : 1;
}

}  // namespace mircuda
