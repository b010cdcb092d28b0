// The launchers. Those that return a bool return false, before any launch,
// if a piece needs more blocks than a grid has.
#pragma once

#include <cuda_runtime.h>

#include "core/job.h"
#include "core/layer.h"
#include "core/low_rank_layer.h"
#include "core/scalar.h"
#include "core/slopes.h"
#include "core/weighing.h"

namespace zogx::cuda {

bool launch_points(const PointsJob& job, const Batch& batch, cudaStream_t stream);
bool launch_large_sums(const SumsJob& job, const Batch& batch, cudaStream_t stream);
bool launch_small_sums(const SumsJob& job, const Batch& batch, int slices, cudaStream_t stream);
bool launch_low_rank_sums(const SumsJob& job, const Batch& batch, cudaStream_t stream);
bool launch_points_by_element(const PointsJob& job, const Batch& batch, cudaStream_t stream);
bool launch_both_sums(const SumsJob& job, const Batch& batch, cudaStream_t stream);
bool launch_row_sums(const SumsJob& job, const Batch& batch, cudaStream_t stream);
bool launch_slopes(const SlopesJob& job, cudaStream_t stream);
bool launch_low_rank_layer(const LowRankLayerJob& job, cudaStream_t stream);
bool launch_norm(const NormJob& job, cudaStream_t stream);
bool launch_layer(const LayerJob& job, cudaStream_t stream);
void launch_weighing(const WeighingJob& job, cudaStream_t stream);

}  // namespace zogx::cuda
