// Hands work to the CPU's threads or to the CUDA library.
#pragma once

#include <functional>
#include <string>

#include "core/job.h"
#include "core/layer.h"
#include "core/low_rank_layer.h"
#include "core/slopes.h"
#include "core/weighing.h"

namespace zogx::ops {

// Python calls one of these two at import. The first returns why the library will not load, or
// nothing. The second gives the reason that CUDA tensors are refused.
std::string load_cuda(const std::string& path);
void refuse_cuda(const std::string& problem);

// Throws, with the remedy, unless the kernels can run on this device.
void require_backend(int32_t device);

constexpr int64_t kElementsPerThread = 1 << 16;  // of a simple loop: some 15 microseconds

// Calls body(begin, end) on torch's threads, on runs of at least `grain` units.
void share_out(int64_t units, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

void run_batch(const PointsJob& job, const Batch& batch, int32_t device);
void run_batch(const SumsJob& job, const Batch& batch, int32_t device);
void run_weighing(const WeighingJob& job, int32_t device);
void run_layer(const LayerJob& job, int32_t device);
void run_norm(const NormJob& job, int32_t device);
void run_low_rank_layer(const LowRankLayerJob& job, int32_t device);
void run_slopes(const SlopesJob& job, int32_t device);
// Calls a compiled episode kernel for each of its groups, on the CPU.
void run_episodes(void (*play)(const void*, int64_t), const void* job, int64_t groups);
void upload(double* to, const double* from, int64_t count, int32_t device);

}  // namespace zogx::ops
