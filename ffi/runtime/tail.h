// The tail in a description: its inputs and outputs for the launchers, and its source for NVRTC.
#pragma once

#include <string>
#include <vector>

#include "kernels/tail.h"
#include "runtime/description.h"

namespace mircuda {

std::vector<TailInput> tail_inputs(const Description& description);
std::vector<TailOutput> tail_outputs(const Description& description);

// As descriptions and kernels spell them.
std::string_view name_of(Type type);
std::string_view name_of(Extent extent);

// The members of `Config` that kernels/tail.h lists.
std::string tail_source(const Description& description);

}  // namespace mircuda
