// Runs the jobs that jobs.py writes to its input, without torch, and writes their memory back.
// Its argument is an instruction set, "best", or "cuda" and then a library from ptx/build.py.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "cpu/work.h"
#include "cuda/launch.h"

using namespace zogx;

namespace {

template <class T = int64_t>
T next() {
  T value;
  if (fread(&value, sizeof value, 1, stdin) != 1) abort();
  return value;
}

// Each is an allocation of exactly its size, so that a sanitizer sees any access outside it.
std::vector<std::vector<char>> buffers;

template <class T>
T* next_pointer() {
  const int64_t buffer = next(), byte = next();
  return buffer < 0 ? nullptr : reinterpret_cast<T*>(buffers.at(buffer).data() + byte);
}

template <class T>
Number<T> next_number() {
  return {next<T>(), next_pointer<T>()};
}

Noise next_noise() {
  return {next_number<uint64_t>(), Purpose(next()), uint32_t(next()),
          uint32_t(next()),        next(),          next_pointer<float>()};
}

PointsJob next_points_job() {
  PointsJob job{next_noise()};
  job.factors = {next_pointer<float>(), next_pointer<float>(), next(), next(), next(),
                 float(next<double>())};
  job.scale = next_number<double>();
  job.points = next(), job.mirrored = next(), job.skipped = next(), job.by_element = next();
  return job;
}

SumsJob next_sums_job() {
  SumsJob job{next_noise()};
  job.low_rank = next(), job.weights_at = next_pointer<double>();
  for (double& weight : job.weights) weight = next<double>();
  job.weight_scale = next<double>(), job.enabled = next_number<double>(), job.rule = RuleId(next());
  for (double& coefficient : job.coefficients) coefficient = next<double>();
  job.squares = next();
  job.rows = next(), job.row_size = next();
  return job;
}

Stacked next_stacked() { return {next_pointer<float>(), next(), next(), next()}; }

LayerJob next_layer_job() {
  return {next(),         next(),         next(),         next(),
          next_stacked(), next_stacked(), next_stacked(), next_pointer<float>()};
}

NormJob next_norm_job() {
  return {next(),
          next(),
          next(),
          bool(next()),
          float(next<double>()),
          next_pointer<float>(),
          next_pointer<float>(),
          next_pointer<float>(),
          next_pointer<float>()};
}

LowRankLayerJob next_low_rank_layer_job() {
  return {next<uint64_t>(),
          uint32_t(next()),
          uint32_t(next()),
          uint32_t(next()),
          int32_t(next()),
          int32_t(next()),
          bool(next()),
          next(),
          next(),
          next(),
          next(),
          next(),
          next<double>(),
          next<double>(),
          Dtype(next()),
          next_pointer<char>(),
          next_pointer<char>()};
}

SlopesJob next_slopes_job() {
  return {next(),
          next(),
          next(),
          int32_t(next()),
          int32_t(next()),
          bool(next()),
          Dtype(next()),
          next_pointer<char>(),
          next_pointer<double>(),
          next<double>(),
          next<double>(),
          next_pointer<double>()};
}

void* cuda_library;

template <class Function>
Function* find(const char* name) {
  void* function = cuda_library ? dlsym(cuda_library, name) : nullptr;
  if (!function) fprintf(stderr, "%s\n", dlerror()), exit(2);
  return reinterpret_cast<Function*>(function);
}

const char* launch(const PointsJob& job, const Batch& batch) {
  return find<decltype(zogx_cuda_points)>("zogx_cuda_points")(job, batch, 0, nullptr);
}

const char* launch(const SumsJob& job, const Batch& batch) {
  return find<decltype(zogx_cuda_sums)>("zogx_cuda_sums")(job, batch, 0, nullptr);
}

void allow_buffers() {
  find<void()>("ptx_clear_buffers")();
  const auto add_buffer = find<void(const void*, size_t)>("ptx_add_buffer");
  for (const auto& buffer : buffers) add_buffer(buffer.data(), buffer.size());
}

template <class Job>
const char* run_cpu(const Job& job, const Batch& batch) {
  const cpu::Work work(job, batch);
  const int64_t cut = work.units() / 3;
  work.run(cut, work.units());
  work.run(0, cut);
  return nullptr;
}

// Reads the job's batch and runs it. Returns null, or what went wrong.
template <class Job>
const char* run(const Job& job, bool on_cuda) {
  const Dtype dtype = Dtype(next());
  std::vector<Piece> pieces(next());
  std::vector<Shape> shapes;
  for (Piece& piece : pieces) {
    piece.in = next_pointer<char>(), piece.out = next_pointer<char>();
    for (void*& moment : piece.moment) moment = next_pointer<char>();
    piece.size = next(), piece.first = next(), piece.point_stride = next(), piece.leaf = next();
    piece.rows = next(), piece.columns = next();
    piece.shape = next() ? int32_t(shapes.size()) : kContiguous;
    if (piece.shape != kContiguous) shapes.push_back(next<Shape>());
  }
  const Batch batch{dtype, pieces.data(), int64_t(pieces.size()), shapes.data()};
  return on_cuda ? launch(job, batch) : run_cpu(job, batch);
}

// Runs a job that has no batch: by its entry to the CUDA library, or as `units` on the CPU.
template <class Job>
const char* run(const Job& job, bool on_cuda, const char* entry,
                void (*on_cpu)(const Job&, int64_t, int64_t), int64_t units) {
  if (on_cuda) return find<const char*(const Job&, int, void*)>(entry)(job, 0, nullptr);
  on_cpu(job, 1, units);
  on_cpu(job, 0, 1);
  return nullptr;
}

const char* run_next(bool on_cuda) {
  switch (next()) {
    case 0:
      return run(next_points_job(), on_cuda);
    case 1:
      return run(next_sums_job(), on_cuda);
    case 2: {
      const auto job = next_layer_job();
      return run(job, on_cuda, "zogx_cuda_layer", cpu::layer, job.members);
    }
    case 3: {
      const auto job = next_norm_job();
      return run(job, on_cuda, "zogx_cuda_norm", cpu::norm, job.members * job.rows);
    }
    case 4: {
      const auto job = next_low_rank_layer_job();
      return run(job, on_cuda, "zogx_cuda_low_rank_layer", cpu::low_rank_layer,
                 job.blocks(cpu::kLayerBlock));
    }
    default: {
      const auto job = next_slopes_job();
      return run(job, on_cuda, "zogx_cuda_slopes", cpu::slopes, job.parts());
    }
  }
}

}  // namespace

int main(int, char** argv) {
  const std::string backend = argv[1];
  const bool on_cuda = backend == "cuda";
  if (on_cuda) {
    cuda_library = dlopen(argv[2], RTLD_NOW);
  } else {
    if (backend != "best" && !cpu::select_instruction_set(backend)) return 2;
    fprintf(stderr, "%s", cpu::instruction_set().c_str());
  }
  for (int64_t number = 0, jobs = next(); number < jobs; ++number) {
    buffers.assign(next(), {});
    for (auto& buffer : buffers) {
      buffer = std::vector<char>(next());
      if (fread(buffer.data(), 1, buffer.size(), stdin) != buffer.size()) abort();
    }
    if (on_cuda) allow_buffers();
    if (const char* problem = run_next(on_cuda)) {
      fprintf(stderr, "job %lld: %s\n", static_cast<long long>(number), problem);
      return 1;
    }
    for (const auto& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
  }
  if (on_cuda) fputs(find<const char*()>("ptx_launches")(), stderr);
}
