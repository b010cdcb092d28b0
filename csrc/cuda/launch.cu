// The entry points: they choose a kernel, and put what goes wrong into words.
#include <algorithm>
#include <string>

#include "cuda/kernels.h"
#include "cuda/launch.h"
#include "cuda/line.h"

namespace zogx::cuda {
namespace {

constexpr int kUploadThreads = 256;

struct Upload {
  double values[kUploadThreads];
};

__global__ void upload_kernel(const __grid_constant__ Upload from, double* to) {
  to[threadIdx.x] = from.values[threadIdx.x];
}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  cudaDeviceGetAttribute(&value, name, device);
  return value;
}

std::string version(int number) {
  return std::to_string(number / 1000) + "." + std::to_string(number % 1000 / 10);
}

std::string explain(cudaError_t error, int device) {
  const std::string built = "zogx's kernels were built with CUDA " + version(CUDART_VERSION);
  const std::string rebuild =
      "run `pip install --force-reinstall --no-deps .` in zogx's source folder";
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (error == cudaErrorInsufficientDriver && driver == 0) {
    return built + ", and there is no NVIDIA driver. Install one that supports that version.";
  }
  if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion) {
    return built + ", and the NVIDIA driver supports only " + version(driver) +
           ". Update the driver, or set CUDACXX to an nvcc of CUDA " + version(driver) +
           " or older and " + rebuild + ".";
  }
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    const std::string card = std::to_string(attribute(cudaDevAttrComputeCapabilityMajor, device)) +
                             std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, device));
    return "zogx was built with no code for cuda:" + std::to_string(device) + ", which is an sm_" +
           card + ". With an nvcc that knows this card, set ZOGX_CUDA_ARCHITECTURES=" + card +
           " and " + rebuild + ".";
  }
  return std::string("a zogx kernel did not launch: ") + cudaGetErrorString(error);
}

// This library has its own copy of the runtime, and the thread may have no context yet. The caller
// holds torch's guard for the same device, which undoes cudaSetDevice.
template <class Body>
const char* on_device(int device, const Body& body) {
  thread_local std::string problem;
  const cudaError_t set = cudaSetDevice(device);
  const cudaError_t done = set == cudaSuccess ? body() : set;
  const cudaError_t last = cudaGetLastError();  // which the next call then does not report again
  if (done == cudaSuccess && last == cudaSuccess) return nullptr;
  problem = explain(done != cudaSuccess ? done : last, device);
  return problem.c_str();
}

cudaError_t status(bool fits_a_grid) {
  return fits_a_grid ? cudaSuccess : cudaErrorInvalidConfiguration;
}

bool launch_sums(const SumsJob& job, const Batch& batch, int device, cudaStream_t stream) {
  if (job.squares) return launch_both_sums(job, batch, stream);
  if (job.row_size) return launch_row_sums(job, batch, stream);
  if (job.low_rank > 0) return launch_low_rank_sums(job, batch, stream);
  int64_t groups = 0;
  for (int64_t i = 0; i < batch.count; ++i) groups += count_runs<kGroup>(batch.pieces[i]);
  // Launches run one after another, so each must fill the device: eight warps a multiprocessor,
  // where a thread has four groups to work on, and four times as many where it has one.
  groups = ceil_div(groups, ceil_div(batch.count, kMaxPieces));
  const int64_t enough = attribute(cudaDevAttrMultiProcessorCount, device) * 256 * kThreadGroups;
  if (groups >= enough) return launch_large_sums(job, batch, stream);
  int slices = 1;
  while (slices < kThreads && slices < ceil_div(job.noise.samples, kSampleBlock) &&
         groups * slices < enough) {
    slices *= 2;
  }
  return launch_small_sums(job, batch, slices, stream);
}

}  // namespace
}  // namespace zogx::cuda

using namespace zogx;
using namespace zogx::cuda;

const char* zogx_cuda_check(int device) {
  cudaFuncAttributes unused;
  return on_device(device, [&] { return cudaFuncGetAttributes(&unused, upload_kernel); });
}

const char* zogx_cuda_points(const PointsJob& job, const Batch& batch, int device, void* stream) {
  const auto launch = job.by_element ? launch_points_by_element : launch_points;
  return on_device(device, [&] { return status(launch(job, batch, cudaStream_t(stream))); });
}

const char* zogx_cuda_sums(const SumsJob& job, const Batch& batch, int device, void* stream) {
  return on_device(device,
                   [&] { return status(launch_sums(job, batch, device, cudaStream_t(stream))); });
}

const char* zogx_cuda_weigh(const WeighingJob& job, int device, void* stream) {
  return on_device(device, [&] {
    launch_weighing(job, cudaStream_t(stream));
    return cudaSuccess;
  });
}

const char* zogx_cuda_layer(const LayerJob& job, int device, void* stream) {
  return on_device(device, [&] { return status(launch_layer(job, cudaStream_t(stream))); });
}

const char* zogx_cuda_norm(const NormJob& job, int device, void* stream) {
  return on_device(device, [&] { return status(launch_norm(job, cudaStream_t(stream))); });
}

const char* zogx_cuda_low_rank_layer(const LowRankLayerJob& job, int device, void* stream) {
  return on_device(device,
                   [&] { return status(launch_low_rank_layer(job, cudaStream_t(stream))); });
}

const char* zogx_cuda_slopes(const SlopesJob& job, int device, void* stream) {
  return on_device(device, [&] { return status(launch_slopes(job, cudaStream_t(stream))); });
}

const char* zogx_cuda_upload(double* to, const double* from, int64_t count, int device,
                             void* stream) {
  return on_device(device, [&] {
    for (int64_t done = 0; done < count; done += kUploadThreads) {
      Upload part{};
      const int threads = int(smaller(kUploadThreads, count - done));
      std::copy_n(from + done, threads, part.values);
      upload_kernel<<<1, threads, 0, cudaStream_t(stream)>>>(part, to + done);
    }
    return cudaSuccess;
  });
}
