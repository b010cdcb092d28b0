// The entry points of the CUDA library, which links neither torch nor Python.
//
// Each queues its work on `stream`, and does not wait. It returns null, or a description of what
// went wrong, which is valid until the thread's next call.
#pragma once

#include "core/job.h"
#include "core/layer.h"
#include "core/low_rank_layer.h"
#include "core/slopes.h"
#include "core/weighing.h"

#define ZOGX_EXPORT extern "C" __attribute__((visibility("default")))

// Whether the driver and the card can run this library's kernels. It launches nothing.
ZOGX_EXPORT const char* zogx_cuda_check(int device);

ZOGX_EXPORT const char* zogx_cuda_points(const zogx::PointsJob& job, const zogx::Batch& batch,
                                         int device, void* stream);
ZOGX_EXPORT const char* zogx_cuda_sums(const zogx::SumsJob& job, const zogx::Batch& batch,
                                       int device, void* stream);
ZOGX_EXPORT const char* zogx_cuda_weigh(const zogx::WeighingJob& job, int device, void* stream);
ZOGX_EXPORT const char* zogx_cuda_layer(const zogx::LayerJob& job, int device, void* stream);
ZOGX_EXPORT const char* zogx_cuda_norm(const zogx::NormJob& job, int device, void* stream);
ZOGX_EXPORT const char* zogx_cuda_low_rank_layer(const zogx::LowRankLayerJob& job, int device,
                                                 void* stream);
ZOGX_EXPORT const char* zogx_cuda_slopes(const zogx::SlopesJob& job, int device, void* stream);

// Copies numbers from the host as kernel arguments. So `from` is free at once, and a CUDA graph
// keeps the values themselves.
ZOGX_EXPORT const char* zogx_cuda_upload(double* to, const double* from, int64_t count, int device,
                                         void* stream);
