#pragma once

#include <cuda_runtime.h>

// An entry point that launches `kernel` on its one array, and returns the problem or null.
#define ENTRY(name, kernel, grid, block, ...)                                  \
  extern "C" __attribute__((visibility("default"))) const char* name(int* x) { \
    kernel<<<grid, block>>>(x, ##__VA_ARGS__);                                 \
    const cudaError_t error = cudaGetLastError();                              \
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);         \
  }
