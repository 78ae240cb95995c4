// From a description to the CUDA source of its kernel, and what that source leaves in a cubin.
#pragma once

#include "runtime/description.h"

namespace mircuda {

// Whether a kernel first copies operands that are not aligned; see staging.h.
enum class Variant { plain, copying };

std::string kernel_source(const Description& description, Variant variant = Variant::plain);

std::string entry_point(const Description& description);

// How much dynamic shared memory the kernel in this cubin needs.
int shared_bytes_of(const std::string& cubin);

}  // namespace mircuda
