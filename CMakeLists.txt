# Driven by setup.py, which knows where torch and Python are. Without TORCH_INCLUDE_DIRS it builds
# only what needs neither: the kernels, for the programs in tests/native.
cmake_minimum_required(VERSION 3.24)
project(zogx LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CSRC ${CMAKE_CURRENT_SOURCE_DIR}/csrc)
include_directories(${CSRC})

# These follow CXXFLAGS, and so win over them: the same bits everywhere need plain IEEE arithmetic.
add_compile_options(-Wall -Wextra -fno-fast-math -ffp-contract=off -fno-math-errno
                    -fno-trapping-math)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wno-maybe-uninitialized -Wno-uninitialized -Wno-psabi) # in its own headers
endif()

add_library(zogx_cpu STATIC csrc/cpu/work.cpp)
function(add_instruction_set name)
  add_library(zogx_${name} OBJECT csrc/cpu/target.cpp)
  target_compile_definitions(zogx_${name} PRIVATE ZOGX_LANES="cpu/lanes_${name}.h"
                                                  ZOGX_KERNELS=kernels_${name})
  target_compile_options(zogx_${name} PRIVATE ${ARGN})
  target_sources(zogx_cpu PRIVATE $<TARGET_OBJECTS:zogx_${name}>)
endfunction()

add_instruction_set(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  # Without this, gcc leaves Philox's independent chains one after another: 10% slower.
  add_instruction_set(avx2 ${avx2} "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
  if(ZOGX_AVX512_EMULATION) # a header that stands in for the intrinsics
    add_compile_definitions(ZOGX_INTRINSICS="${ZOGX_AVX512_EMULATION}")
    add_instruction_set(avx512 ${avx2})
  else()
    add_instruction_set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()

if(NOT TORCH_INCLUDE_DIRS)
  add_subdirectory(tests/native)
  return()
endif()

if(ZOGX_NVCC)
  include(csrc/cuda/library.cmake)
endif()

configure_file(csrc/ops/build_facts.h.in build_facts.h @ONLY)
file(GLOB operators CONFIGURE_DEPENDS ${CSRC}/ops/*.cpp)
add_library(_C MODULE ${operators})
set_target_properties(_C PROPERTIES PREFIX "" SUFFIX ".so" SKIP_BUILD_RPATH ON CXX_STANDARD 20)
target_include_directories(_C PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(_C SYSTEM PRIVATE ${PYTHON_INCLUDE_DIRS} ${TORCH_INCLUDE_DIRS})
# The stable ABI of torch 2.10: this binary then loads beside that and every later version.
target_compile_definitions(_C PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(_C PRIVATE -fno-plt) # each tensor takes ten calls into torch
target_link_directories(_C PRIVATE ${TORCH_LIBRARY_DIR})
target_link_libraries(_C PRIVATE zogx_cpu torch_cpu ${CMAKE_DL_LIBS})
if(APPLE)
  target_link_options(_C PRIVATE -undefined dynamic_lookup)
endif()
