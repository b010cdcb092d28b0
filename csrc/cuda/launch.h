// The one entry point of the CUDA library, which links neither torch nor Python.
#pragma once

#include "core/job.h"

// Queues the batch on `stream`, and does not wait. Returns null, or a static description of what
// went wrong.
extern "C" __attribute__((visibility("default"))) const char* zogx_cuda_launch(
    const zogx::Job& job, const zogx::Batch& batch, int device, void* stream);
