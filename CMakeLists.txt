cmake_minimum_required(VERSION 3.18...3.30)
project(tritonbatch LANGUAGES CXX)

set(TRITONBATCH_CUDA AUTO CACHE STRING "Build the device kernel: AUTO (if nvcc is found), ON or OFF")
option(TRITONBATCH_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
include_directories(csrc)

function(enable_sanitizers target)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(${target} PRIVATE ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(${target} PRIVATE ${sanitizers})
endfunction()

pybind11_add_module(_kernel NO_EXTRAS csrc/batching/module.cpp)
# The device kernel reads bytes as wider words, on the host too when it is simulated.
target_compile_options(_kernel PRIVATE -Wall -Wextra -fno-strict-aliasing)
pybind11_add_module(_layers NO_EXTRAS csrc/layers/module.cpp)
target_compile_options(_layers PRIVATE -Wall -Wextra -ffp-contract=fast -fopenmp-simd)

# The kernels are compiled once for each instruction set, and the processor picks at run time.
function(add_kernels name)
  add_library(${name}_kernels OBJECT csrc/layers/kernels/kernels.cpp)
  set_target_properties(${name}_kernels PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name}_kernels PRIVATE TB_KERNELS=${name}_kernels)
  target_compile_options(${name}_kernels PRIVATE
    -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_link_libraries(_layers PRIVATE ${name}_kernels)
  if(TRITONBATCH_SANITIZE)
    enable_sanitizers(${name}_kernels)
    target_compile_definitions(${name}_kernels PRIVATE TB_COMPACT)
  endif()
endfunction()

add_kernels(portable)
add_kernels(simulated -DTB_SIMULATED -DTB_COMPACT -O1)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512bw -mfma)
endif()

if(TRITONBATCH_SANITIZE)
  enable_testing()
  enable_sanitizers(_kernel)
  enable_sanitizers(_layers)
endif()
install(TARGETS _kernel _layers DESTINATION tritonbatch)

add_subdirectory(csrc/strategy)

# configs/ is the only copy of the templates; `tritonbatch new` reads them from the package.
install(DIRECTORY configs/ DESTINATION tritonbatch/_templates
  PATTERN __pycache__ EXCLUDE PATTERN deploy EXCLUDE)
if(TRITONBATCH_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(TRITONBATCH_CUDA STREQUAL "ON" OR (TRITONBATCH_CUDA STREQUAL "AUTO" AND CMAKE_CUDA_COMPILER))
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  pybind11_add_module(_device_kernel NO_EXTRAS csrc/cuda/module.cpp csrc/cuda/device.cu)
  set_target_properties(_device_kernel PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  # Machine code for every major architecture that this nvcc knows, and PTX for later ones.
  target_compile_options(_device_kernel PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-arch=all-major>)
  install(TARGETS _device_kernel DESTINATION tritonbatch)
endif()
