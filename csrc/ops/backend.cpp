#include "ops/backend.h"

#include <dlfcn.h>
#include <pthread.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>

#include "cpu/work.h"
#include "cuda/launch.h"
#include "ops/operand.h"

namespace zogx::ops {
namespace {

// Looked up, not linked, so that one binary loads beside torch's CPU and CUDA builds.
struct {
  decltype(zogx_cuda_check)* check;
  decltype(zogx_cuda_points)* points;
  decltype(zogx_cuda_sums)* sums;
  decltype(zogx_cuda_weigh)* weigh;
  decltype(zogx_cuda_layer)* layer;
  decltype(zogx_cuda_norm)* norm;
  decltype(zogx_cuda_low_rank_layer)* low_rank_layer;
  decltype(zogx_cuda_slopes)* slopes;
  decltype(zogx_cuda_upload)* upload;
  AOTITorchError (*current_stream)(int32_t, void**);
} cuda;
std::string cuda_problem = "zogx's CUDA library is not loaded";
std::atomic<bool> checked[128];  // by device; torch's indices have seven bits

template <class Function>
bool find(void* library, const char* name, Function*& function) {
  function = library ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
  return function != nullptr;
}

template <class Entry, class... Arguments>
void launch(int32_t device, Entry* entry, const Arguments&... arguments) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(cuda.current_stream(device, &stream));
  if (const char* problem = entry(arguments..., device, stream)) throw std::runtime_error(problem);
}

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

void run_on_threads(const cpu::Work& work) {
  share_out(work.units(), work.grain(), [&](int64_t begin, int64_t end) { work.run(begin, end); });
}

}  // namespace

std::string load_cuda(const std::string& path) {
  void* own = dlopen(path.c_str(), RTLD_NOW);
  if (!(find(own, "zogx_cuda_check", cuda.check) && find(own, "zogx_cuda_points", cuda.points) &&
        find(own, "zogx_cuda_sums", cuda.sums) && find(own, "zogx_cuda_weigh", cuda.weigh) &&
        find(own, "zogx_cuda_layer", cuda.layer) && find(own, "zogx_cuda_norm", cuda.norm) &&
        find(own, "zogx_cuda_low_rank_layer", cuda.low_rank_layer) &&
        find(own, "zogx_cuda_slopes", cuda.slopes) && find(own, "zogx_cuda_upload", cuda.upload))) {
    return dlerror();
  }
  // Global symbols come first, as they do for the functions of torch that are linked.
  const char* name = "aoti_torch_get_current_cuda_stream";
  if (!find(dlopen(nullptr, RTLD_LAZY), name, cuda.current_stream) &&
      !find(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), name, cuda.current_stream)) {
    return "torch's own CUDA library is not loaded";
  }
  cuda_problem.clear();
  return {};
}

void refuse_cuda(const std::string& problem) { cuda_problem = problem; }

void require_backend(int32_t device) {
  if (device == kHost) return;
  if (!cuda_problem.empty()) throw std::runtime_error(cuda_problem);
  if (checked[device]) return;
  const torch::stable::accelerator::DeviceGuard guard(device);
  if (const char* problem = cuda.check(device)) throw std::runtime_error(problem);
  checked[device] = true;
}

void share_out(int64_t units, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (forked || units <= grain) return body(0, units);
  torch::stable::parallel_for(0, units, grain, body);
}

void run_batch(const PointsJob& job, const Batch& batch, int32_t device) {
  device == kHost ? run_on_threads({job, batch}) : launch(device, cuda.points, job, batch);
}

void run_batch(const SumsJob& job, const Batch& batch, int32_t device) {
  device == kHost ? run_on_threads({job, batch}) : launch(device, cuda.sums, job, batch);
}

void run_weighing(const WeighingJob& job, int32_t device) {
  device == kHost ? cpu::weigh(job) : launch(device, cuda.weigh, job);
}

void run_layer(const LayerJob& job, int32_t device) {
  if (device != kHost) return launch(device, cuda.layer, job);
  constexpr int64_t kProductsPerThread = 1 << 18;  // some 15 microseconds
  const int64_t products = job.rows * job.outputs * (job.inputs + 1);
  share_out(job.members, ceil_div(kProductsPerThread, products),
            [&](int64_t begin, int64_t end) { cpu::layer(job, begin, end); });
}

void run_norm(const NormJob& job, int32_t device) {
  if (device != kHost) return launch(device, cuda.norm, job);
  share_out(job.members * job.rows, ceil_div(kElementsPerThread, job.width),
            [&](int64_t begin, int64_t end) { cpu::norm(job, begin, end); });
}

void run_low_rank_layer(const LowRankLayerJob& job, int32_t device) {
  if (device != kHost) return launch(device, cuda.low_rank_layer, job);
  const int64_t vectors = smaller(job.sides * job.rows, cpu::kLayerBlock);
  const int64_t elements = (vectors + 2) * (job.inputs + job.outputs) * job.rank;
  share_out(job.blocks(cpu::kLayerBlock), ceil_div(kElementsPerThread, elements),
            [&](int64_t begin, int64_t end) { cpu::low_rank_layer(job, begin, end); });
}

void run_slopes(const SlopesJob& job, int32_t device) {
  if (device != kHost) return launch(device, cuda.slopes, job);
  share_out(job.parts(), ceil_div(kElementsPerThread, smaller(job.width, job.kSpan) + 8),
            [&](int64_t begin, int64_t end) { cpu::slopes(job, begin, end); });
}

void run_episodes(void (*play)(const void*, int64_t), const void* job, int64_t groups) {
  std::atomic<int64_t> next{0};  // groups end at different steps, so each thread takes the next one
  share_out(groups, 1, [&](int64_t, int64_t) {
    for (int64_t group; (group = next++) < groups;) play(job, group);
  });
}

void upload(double* to, const double* from, int64_t count, int32_t device) {
  launch(device, cuda.upload, to, from, count);
}

}  // namespace zogx::ops
