#include "cpu/work.h"

#include <algorithm>
#include <atomic>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace zogx::cpu {

Kernel kernel_scalar, kernel_avx2, kernel_avx512, kernel_neon;

namespace {

struct Target {
  const char* name;
  Kernel* kernel;
};

const std::vector<Target>& targets() {
  static const std::vector<Target> found = [] {
    std::vector<Target> list;
#if defined(__x86_64__)
    __builtin_cpu_init();
    // Every processor with these two has F16C as well.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef ZOGX_INTRINSICS
    const bool avx512 = true;  // emulated
#else
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#endif
    if (avx2 && avx512) list.push_back({"avx512", kernel_avx512});
    if (avx2) list.push_back({"avx2", kernel_avx2});
#elif defined(__aarch64__)
    list.push_back({"neon", kernel_neon});
#endif
    list.push_back({"scalar", kernel_scalar});
    return list;
  }();
  return found;
}

std::atomic<size_t> selected{0};

// torch.set_flush_denormal, or a library built with fast-math, changes the arithmetic of some
// threads and not of others. The kernels always run with IEEE's defaults.
class DefaultArithmetic {
 public:
  DefaultArithmetic() : saved_(get()) {
    if (saved_ & kModes) set(saved_ & ~kModes);
  }
  ~DefaultArithmetic() {
    if (saved_ & kModes) set(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kModes = 0xe040;  // flush to zero, rounding, denormals are zero
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t value) { _mm_setcsr(unsigned(value)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kModes = 0x1c80000;  // flush to zero, rounding, the same for fp16
  static uint64_t get() {
    uint64_t value;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void set(uint64_t value) { asm volatile("msr fpcr, %0" : : "r"(value)); }
#else
  static constexpr uint64_t kModes = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif
  uint64_t saved_;
};

constexpr int64_t kUnit = 128;              // elements: whole calls and whole cache lines
constexpr int64_t kDrawsPerThread = 32768;  // some 15 microseconds

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Target& target : targets()) names.emplace_back(target.name);
  return names;
}

std::string instruction_set() { return targets()[selected].name; }

bool select_instruction_set(const std::string& name) {
  for (size_t i = 0; i < targets().size(); ++i) {
    if (name != targets()[i].name) continue;
    selected = i;
    return true;
  }
  return false;
}

Work::Work(const Job& job, const Batch& batch)
    : job_(job), batch_(batch), kernel_(targets()[selected].kernel), starts_(batch.count + 1) {
  const int64_t passes = job.sums ? 1 : job.samples;
  for (int64_t i = 0; i < batch.count; ++i) {
    starts_[i + 1] = starts_[i] + ceil_div(batch.pieces[i].size, kUnit) * passes;
  }
  grain_ = ceil_div(kDrawsPerThread, kUnit * (job.sums ? job.samples : 1));
}

void Work::run(int64_t begin, int64_t end) const {
  const DefaultArithmetic arithmetic;
  int64_t index = std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1;
  while (begin < end) {
    const Piece& piece = batch_.pieces[index];
    const int64_t per_pass = ceil_div(piece.size, kUnit), within = begin - starts_[index];
    const int64_t first = within % per_pass, count = std::min(end - begin, per_pass - first);
    kernel_(job_, batch_, piece, within / per_pass, first * kUnit,
            std::min((first + count) * kUnit, piece.size));
    begin += count;
    if (begin == starts_[index + 1]) ++index;
  }
}

}  // namespace zogx::cpu
