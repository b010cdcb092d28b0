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

Job next_job() {
  Job job{};
  job.seed = next<uint64_t>(), job.seed_at = next_pointer<int64_t>();
  job.purpose = Purpose(next()), job.distribution = next();
  job.first_sample = next(), job.samples = next(), job.sums = next();
  job.scale = next<double>(), job.scale_at = next_pointer<double>();
  job.points = next(), job.mirrored = next(), job.skipped = next();
  job.weights_at = next_pointer<double>(), job.enabled_at = next_pointer<double>();
  job.rule = RuleId(next());
  for (double& weight : job.weights) weight = next<double>();
  for (double& coefficient : job.coefficients) coefficient = next<double>();
  job.low_rank = {next_pointer<float>(), next_pointer<float>(), next(), next(), next(),
                  float(next<double>())};
  return job;
}

void* cuda_library;

template <class Function>
Function* find(const char* name) {
  void* function = cuda_library ? dlsym(cuda_library, name) : nullptr;
  if (!function) fprintf(stderr, "%s\n", dlerror()), exit(2);
  return reinterpret_cast<Function*>(function);
}

void run_cuda(const Job& job, const Batch& batch, int64_t number) {
  find<void()>("ptx_clear_buffers")();
  const auto add_buffer = find<void(const void*, size_t)>("ptx_add_buffer");
  for (const auto& buffer : buffers) add_buffer(buffer.data(), buffer.size());
  const auto launch = find<decltype(zogx_cuda_launch)>("zogx_cuda_launch");
  if (const char* problem = launch(job, batch, 0, nullptr)) {
    fprintf(stderr, "job %lld: %s\n", static_cast<long long>(number), problem);
    exit(1);
  }
}

void run_cpu(const Job& job, const Batch& batch) {
  const cpu::Work work(job, batch);
  const int64_t cut = work.units() / 3;
  work.run(cut, work.units());
  work.run(0, cut);
}

}  // namespace

int main(int, char** argv) {
  const std::string backend = argv[1];
  if (backend == "cuda") {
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
    const Job job = next_job();
    const Dtype dtype = Dtype(next());
    std::vector<Piece> pieces(next());
    std::vector<Shape> shapes;
    for (Piece& piece : pieces) {
      piece = {next_pointer<char>(),
               next_pointer<char>(),
               {next_pointer<char>(), next_pointer<char>()},
               next(),
               next(),
               next(),
               uint32_t(next()),
               kContiguous};
      if (!next()) continue;
      piece.shape = int32_t(shapes.size());
      shapes.push_back(next<Shape>());
    }
    const Batch batch{dtype, pieces.data(), int64_t(pieces.size()), shapes.data()};
    backend == "cuda" ? run_cuda(job, batch, number) : run_cpu(job, batch);
    for (const auto& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
  }
  if (backend == "cuda") fputs(find<const char*()>("ptx_launches")(), stderr);
}
