// What the parts of the stand-in share, and translated PTX does not see.
#pragma once

#include <string>

#include "machine.h"

#define PTX_EXPORT extern "C" __attribute__((visibility("default")))

namespace ptx {

constexpr u32 kMaxThreads = 1024, kWarp = 32;

// Time moves on whenever threads meet in a way that orders memory.
struct Timeline {
  u64 now = 1;
  u64 barrier = 1;  // when the block last met, or began
};
extern Timeline timeline;

// The running thread's number in its block.
u32 thread_number();

// Whether what `thread` did at `time`, since the last barrier, is ordered before this moment.
bool is_ordered(u32 thread, u64 time);

// Returns the first fault, at which it stops, or an empty string.
std::string run_grid(const Kernel& kernel, Triple grid, Triple block);

}  // namespace ptx
