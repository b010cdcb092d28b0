#include "ops/backend.h"

#include <dlfcn.h>
#include <pthread.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include "cpu/work.h"
#include "ops/operand.h"

namespace zogx::ops {
namespace {

decltype(zogx_cuda_launch)* cuda_launch = nullptr;
AOTITorchError (*current_cuda_stream)(int32_t, void**) = nullptr;
std::string cuda_problem = "zogx's CUDA library is not loaded";

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void set_cuda_backend(decltype(zogx_cuda_launch)* launch, const char* problem) {
  cuda_launch = nullptr;
  cuda_problem = problem;
  if (!launch) return;
  // Looked up, not linked, so that one binary loads beside torch's CPU and CUDA builds.
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
  if (!symbol) {
    cuda_problem = "torch's CUDA library is not loaded; install a CUDA build of torch";
    return;
  }
  current_cuda_stream = reinterpret_cast<decltype(current_cuda_stream)>(symbol);
  cuda_launch = launch;
}

void require_backend(int32_t device) {
  if (device != kHost && !cuda_launch) throw std::runtime_error(cuda_problem);
}

void run_batch(const Job& job, const Batch& batch, int32_t device) {
  if (device == kHost) {
    const cpu::Work work(job, batch);
    if (forked || work.units() <= work.grain()) return work.run(0, work.units());
    return torch::stable::parallel_for(0, work.units(), work.grain(),
                                       [&](int64_t begin, int64_t end) { work.run(begin, end); });
  }
  const torch::stable::accelerator::DeviceGuard guard(device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(current_cuda_stream(device, &stream));
  if (const char* problem = cuda_launch(job, batch, device, stream)) {
    throw std::runtime_error(std::string("a zogx kernel did not launch: ") + problem);
  }
}

}  // namespace zogx::ops
