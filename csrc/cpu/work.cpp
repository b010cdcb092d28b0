#include "cpu/work.h"

#include <algorithm>
#include <atomic>

#include "cpu/staging.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace zogx::cpu {

extern const Kernels kernels_scalar, kernels_avx2, kernels_avx512, kernels_neon;

namespace {

struct Target {
  const char* name;
  const Kernels* kernels;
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
    if (avx2 && avx512) list.push_back({"avx512", &kernels_avx512});
    if (avx2) list.push_back({"avx2", &kernels_avx2});
#elif defined(__aarch64__)
    list.push_back({"neon", &kernels_neon});
#endif
    list.push_back({"scalar", &kernels_scalar});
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
constexpr int64_t kProductsPerDraw = 16;    // that take the same time

struct OneThread {
  static void wait() {}
  template <class Body>
  static void each(int64_t count, const Body& body) {
    for (int64_t i = 0; i < count; ++i) body(i);
  }
  static void sort(double* values, int64_t size) { std::sort(values, values + size); }
};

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

template <class Units>
void Work::count(const Units& units_of) {
  starts_.resize(batch_.count + 1);
  for (int64_t i = 0; i < batch_.count; ++i) {
    starts_[i + 1] = starts_[i] + units_of(batch_.pieces[i]);
  }
}

// A piece's units run over its elements, and then over the samples.
Work::Work(const PointsJob& job, const Batch& batch)
    : batch_(batch), grain_(kDrawsPerThread / kUnit) {
  count([&](const Piece& piece) { return ceil_div(piece.size, kUnit) * job.noise.samples; });
  run_units_ = [this, &job](const Piece& piece, int64_t begin, int64_t end) {
    const int64_t per_sample = ceil_div(piece.size, kUnit);
    while (begin < end) {
      const int64_t first = begin % per_sample, units = std::min(end - begin, per_sample - first);
      run_staged(
          batch_, piece, job.points, first * kUnit, std::min((first + units) * kUnit, piece.size),
          [&](const Piece& part, int64_t from, int64_t to) {
            targets()[selected].kernels->points(job, batch_, part, begin / per_sample, from, to);
          });
      begin += units;
    }
  };
}

Work::Work(const SumsJob& job, const Batch& batch) : batch_(batch) {
  if (job.low_rank == 0) {
    count([](const Piece& piece) { return ceil_div(piece.size, kUnit); });
    grain_ = ceil_div(kDrawsPerThread, kUnit * job.noise.samples);
    run_units_ = [this, &job](const Piece& piece, int64_t begin, int64_t end) {
      run_staged(batch_, piece, 1, begin * kUnit, std::min(end * kUnit, piece.size),
                 [&](const Piece& part, int64_t from, int64_t to) {
                   targets()[selected].kernels->sums(job, batch_, part, from, to);
                 });
    };
    return;
  }
  const int64_t side = panel_side(job.low_rank == 1, batch.dtype == Dtype::kFloat64 ? 8 : 4);
  int64_t elements = 0;
  count([&](const Piece& piece) {
    elements += piece.size;
    return ceil_div(piece.size / piece.columns, side) * ceil_div(piece.columns, side);
  });
  const double draws = elements * (1 + double(job.noise.samples) * job.low_rank / kProductsPerDraw);
  grain_ = 1 + int64_t(units() * kDrawsPerThread / draws);
  run_units_ = [this, &job](const Piece& piece, int64_t begin, int64_t end) {
    for (; begin < end; ++begin) targets()[selected].kernels->panel(job, batch_, piece, begin);
  };
}

void Work::run(int64_t begin, int64_t end) const {
  const DefaultArithmetic arithmetic;
  int64_t index = std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1;
  for (; begin < end; begin = starts_[++index]) {
    run_units_(batch_.pieces[index], begin - starts_[index],
               std::min(end, starts_[index + 1]) - starts_[index]);
  }
}

void weigh(const WeighingJob& job) {
  const DefaultArithmetic arithmetic;
  Weighing<OneThread>(job).run();
}

void layer(const LayerJob& job, int64_t begin, int64_t end) {
  const Kernels& kernels = *targets()[selected].kernels;
  // A rollout's weights may not fit the cache. Each call begins with those that the last one read.
  thread_local bool backwards = false;
  backwards = !backwards;
  const int64_t together = ceil_div(2048, job.rows * job.outputs);
  const int64_t runs = ceil_div(end - begin, together);
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t first = begin + (backwards ? runs - 1 - run : run) * together;
    kernels.layer(job, first, std::min(first + together, end));
  }
}

void norm(const NormJob& job, int64_t begin, int64_t end) {
  const DefaultArithmetic arithmetic;
  targets()[selected].kernels->norm(job, begin, end);
}

void low_rank_layer(const LowRankLayerJob& job, int64_t begin, int64_t end) {
  const DefaultArithmetic arithmetic;
  targets()[selected].kernels->low_rank_layer(job, begin, end);
}

void slopes(const SlopesJob& job, int64_t begin, int64_t end) {
  const DefaultArithmetic arithmetic;
  targets()[selected].kernels->slopes(job, begin, end);
}

double largest(Dtype dtype, const void* values, int64_t count) {
  return targets()[selected].kernels->largest(dtype, values, count);
}

}  // namespace zogx::cpu
