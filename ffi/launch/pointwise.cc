// The arguments of the pointwise family.
#include "launch/families.h"
#include "launch/product.h"
#include "runtime/tail.h"

namespace mircuda {

Launch prepare_pointwise(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  Domain domain{description.number("count"), description.number("rows"),
                description.number("columns")};
  require(domain.count > 0 && domain.rows > 0 && domain.columns > 0 && domain.columns % 8 == 0 &&
              (domain.rows % 16 == 0 || !description.number("aligned_rows")),
          "this pointwise kernel cannot run on ", domain.rows, " x ", domain.columns, " elements");
  long long down = ceil_div(domain.rows, 128), across = ceil_div(domain.columns, 128);

  PointwiseArguments arguments{};
  arguments.tail = take_tail(description, buffers, domain, across, down);
  arguments.rows = domain.rows;
  arguments.columns = domain.columns;
  arguments.tiles_down = divisor(down);
  arguments.tiles_across = divisor(across);
  arguments.releases_early =
      description.number("releases_early") && description.number("dependent_launch");

  std::vector inputs = tail_inputs(description);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TailInputView& view = arguments.tail.inputs[i];
    require(inputs[i].kind != InputKind::tile ||
                (view.pitch % 8 == 0 && reinterpret_cast<uintptr_t>(view.data) % 16 == 0),
            "the rows of the call's 'input", i, "' do not start on multiples of 8 elements");
  }
  return {domain.count * down * across, arguments};
}

}  // namespace mircuda
