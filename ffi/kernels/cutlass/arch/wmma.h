// Hides CUTLASS's header of this name, which turns its wmma support on. Our kernels do not use
// wmma, and it needs headers that the CUDA runtime's wheel lacks.
#pragma once
