cmake_minimum_required(VERSION 3.26)
project(mircuda_jax LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Sets `variable` to where a build requirement installed the file or folder `path`.
function(locate variable distribution path)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "from importlib.metadata import distribution as d; print(d('${distribution}').locate_file('${path}'))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

locate(XLA_HEADERS jaxlib jaxlib/include)
locate(CUDA_HEADERS nvidia-cuda-runtime nvidia/cu13/include)
locate(NVRTC_HEADERS nvidia-cuda-nvrtc nvidia/cu13/include)
locate(CCCL_HEADERS nvidia-cuda-cccl nvidia/cu13/include/cccl)
locate(CCCL_LICENCE nvidia-cuda-cccl nvidia_cuda_cccl-13.0.85.dist-info/licenses/License.txt)
locate(CUTLASS_HEADERS nvidia-cutlass cutlass_library/source/include)
locate(CUTLASS_LICENCE nvidia-cutlass nvidia_cutlass-4.2.0.0.dist-info/licenses/LICENSE.txt)

# The module links no CUDA library, and holds no device code.
file(GLOB SOURCES CONFIGURE_DEPENDS ffi/runtime/*.cc ffi/launch/*.cc)
nanobind_add_module(_ffi STABLE_ABI NOMINSIZE ${SOURCES})
target_include_directories(_ffi PRIVATE ffi)
target_include_directories(_ffi SYSTEM PRIVATE ${XLA_HEADERS} ${CUDA_HEADERS} ${NVRTC_HEADERS})
target_compile_options(_ffi PRIVATE -Wall -Wextra)
target_link_libraries(_ffi PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _ffi LIBRARY DESTINATION mircuda_jax)

# What NVRTC compiles at run time. CUTLASS 4.2 does not compile against later releases of CCCL, so
# the one that it was made for travels with it. So do the module's own sources, by which a checkout
# can tell that it has changed since.
set(HEADERS mircuda_jax/include)
install(DIRECTORY ffi DESTINATION ${HEADERS})
install(DIRECTORY ${CUTLASS_HEADERS}/cutlass ${CUTLASS_HEADERS}/cute DESTINATION ${HEADERS})
install(FILES ${CUTLASS_LICENCE} DESTINATION ${HEADERS}/cutlass)
install(DIRECTORY ${CCCL_HEADERS}/cuda ${CCCL_HEADERS}/nv DESTINATION ${HEADERS}/cccl)
install(FILES ${CCCL_LICENCE} DESTINATION ${HEADERS}/cccl)
