// Brings the descriptions of earlier releases up to date, so that nothing else has to know them.
#pragma once

#include "runtime/description.h"

namespace mircuda {

// Format v1 left out constants that were false, stated the kernel's shared memory, and had its
// buffers in a fixed order.
void upgrade_from_v1(Description& description);

}  // namespace mircuda
