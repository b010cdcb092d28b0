// A stand-in for the CUDA runtime. A launch runs to its end at once, and a fault in it is the next
// error, whose string says what happened. These variables of the environment are read at each use:
//
//   ZOGX_PTX_MULTIPROCESSORS      132 unless set
//   ZOGX_PTX_COMPUTE_CAPABILITY   90
//   ZOGX_PTX_DRIVER_VERSION       the runtime's own, such as 13000
//   ZOGX_PTX_SET_DEVICE_ERROR     what cudaSetDevice returns
//   ZOGX_PTX_ATTRIBUTES_ERROR     what cudaFuncGetAttributes returns
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "threads.h"

namespace ptx {
namespace {

// Both are filled while the library loads, in any order.
auto& kernels() {
  static std::map<std::string, Kernel*> by_name;
  return by_name;
}

auto& names() {
  static std::map<const void*, std::string> by_host_function;
  return by_host_function;
}

struct Configuration {
  dim3 grid, block;
  size_t dynamic_shared;
  void* stream;
};
thread_local Configuration configuration;
thread_local cudaError_t last_error;
thread_local int current_device;
thread_local std::string last_fault;
std::mutex one_launch;

int setting(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}

cudaError_t report(int error) {
  if (error != cudaSuccess) last_error = cudaError_t(error);
  return cudaError_t(error);
}

u32 total_size(Variable** variables) {
  u32 size = 0;
  for (; *variables; ++variables) {
    const u32 alignment = (*variables)->alignment;
    size = (size + alignment - 1) / alignment * alignment + (*variables)->size;
  }
  return size;
}

std::string broken_limit(const Kernel& kernel, dim3 grid, dim3 block, size_t dynamic_shared) {
  const u128 threads = u128(block.x) * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || !threads) return "an empty grid or block";
  if (grid.x > 0x7fffffff || grid.y > 0xffff || grid.z > 0xffff) return "too large a grid";
  if (threads > kernel.max_threads || block.z > 64) return "too large a block";
  if (total_size(kernel.parameters) > 4096) return "parameters of more than 4096 bytes";
  if (total_size(kernel.shared) > 48 * 1024) return "more than 48 KB of shared memory";
  return dynamic_shared ? "dynamic shared memory is not known here" : "";
}

cudaError_t launch(Kernel& kernel, dim3 grid, dim3 block, void** arguments, size_t dynamic_shared) {
  const std::lock_guard lock(one_launch);
  std::string fault = broken_limit(kernel, grid, block, dynamic_shared);
  if (fault.empty()) {
    for (int i = 0; kernel.parameters[i]; ++i) kernel.parameters[i]->fill(arguments[i]);
    ++kernel.launches;
    fault = run_grid(kernel, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z});
  }
  if (fault.empty()) return cudaSuccess;
  last_fault = fault + ", in " + kernel.name;
  fprintf(stderr, "%s\n", last_fault.c_str());
  return report(cudaErrorLaunchFailure);
}

Kernel& kernel_of(const void* host_function) { return *kernels().at(names().at(host_function)); }

}  // namespace

Kernel::Kernel(const char* name, void (*body)(), u32 max_threads, Variable** parameters,
               Variable** shared)
    : name(name), body(body), max_threads(max_threads), parameters(parameters), shared(shared) {
  kernels()[name] = this;
}

}  // namespace ptx

using namespace ptx;

// A line for every kernel: its name, and how often it was launched.
PTX_EXPORT const char* ptx_launches() {
  static std::string text;
  text.clear();
  for (const auto& [name, kernel] : kernels()) {
    text += name + " " + std::to_string(kernel->launches) + "\n";
  }
  return text.c_str();
}

// Launches a kernel that has no host code, as the driver does. Returns its fault, or null.
PTX_EXPORT const char* ptx_launch(const char* name, const dim3* grid, const dim3* block,
                                  void** arguments, unsigned dynamic_shared) {
  const cudaError_t error = launch(*kernels().at(name), *grid, *block, arguments, dynamic_shared);
  return error == cudaSuccess ? nullptr : last_fault.c_str();
}

extern "C" {

// What nvcc's host code calls.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, ...) {}

void __cudaRegisterFunction(void**, const char* host_function, char*, const char* name, ...) {
  names()[host_function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t dynamic_shared, void* stream) {
  configuration = {grid, block, dynamic_shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* dynamic_shared,
                                       void** stream) {
  *grid = configuration.grid, *block = configuration.block;
  *dynamic_shared = configuration.dynamic_shared, *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(Kernel** kernel, const void* host_function) {
  *kernel = &kernel_of(host_function);
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t dynamic_shared, cudaStream_t) {
  return launch(*kernel, grid, block, arguments, dynamic_shared);
}

// The public functions.

cudaError_t cudaLaunchKernel(const void* host_function, dim3 grid, dim3 block, void** arguments,
                             size_t dynamic_shared, cudaStream_t) {
  return launch(kernel_of(host_function), grid, block, arguments, dynamic_shared);
}

cudaError_t cudaSetDevice(int device) {
  const cudaError_t error = report(setting("ZOGX_PTX_SET_DEVICE_ERROR", cudaSuccess));
  if (error == cudaSuccess) current_device = device;
  return error;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = setting("ZOGX_PTX_DRIVER_VERSION", CUDART_VERSION);
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* host_function) {
  if (const int error = setting("ZOGX_PTX_ATTRIBUTES_ERROR", cudaSuccess)) return report(error);
  const Kernel& kernel = kernel_of(host_function);
  *attributes = {};
  attributes->maxThreadsPerBlock = kernel.max_threads;
  attributes->sharedSizeBytes = total_size(kernel.shared);
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int capability = setting("ZOGX_PTX_COMPUTE_CAPABILITY", 90);
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      *value = setting("ZOGX_PTX_MULTIPROCESSORS", 132);
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMajor:
      *value = capability / 10;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
      *value = capability % 10;
      return cudaSuccess;
    default:
      return report(cudaErrorInvalidValue);
  }
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorLaunchFailure:
      return last_fault.c_str();
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available for execution on the device";
    default:
      return "unknown error";
  }
}

}  // extern "C"
