// Runs the jobs that jobs.py writes to its input, without torch, and writes their memory back.
// Its argument is an instruction set, "best", or "cuda" for the CUDA kernels' bodies on the host.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "cpu/work.h"
#include "cuda/points.h"
#include "cuda/sums.h"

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

template <class T, class D>
void run_block(cuda::Kernel kernel, const cuda::Table& table, uint32_t block) {
  // A GPU promises no order. Going backwards shows up code that leans on the natural one.
  const auto each_thread = [&](const auto& body) {
    for (int i = 0; i < cuda::kThreads; ++i) body(block % 2 ? i : cuda::kThreads - 1 - i);
  };
  if (kernel == cuda::Kernel::kPoints) {
    each_thread([&](int thread) { cuda::points<T, D>(table, block, thread); });
  } else if (kernel == cuda::Kernel::kSums) {
    each_thread([&](int thread) { cuda::sums<T, D>(table, block, thread); });
  } else {
    const auto shared = std::make_unique<cuda::SharedMemory<Compute<T>>>();
    memset(shared.get(), 0xff, sizeof *shared);  // NaNs
    const cuda::SharedSums<T, D> sums(table, *shared, block);
    for (int64_t phase = 0; phase < sums.phases(); ++phase) {
      each_thread([&](int thread) { sums.run(phase, thread); });
    }
  }
}

void run_cuda(const Job& job, const Batch& batch) {
  with_dtype(batch.dtype, [&](auto type) {
    with_source(job, [&](auto source) {
      const auto launch = [&](cuda::Kernel kernel, const cuda::Table table) {
        fprintf(stderr, " kernel%d", int(kernel));
        if (table.blocks() == 0) abort();  // an error on a GPU
        for (uint32_t block = table.blocks(); block-- > 0;) {
          run_block<decltype(type), decltype(source)>(kernel, table, block);
        }
      };
      if (!cuda::plan(job, batch, sizeof type, launch)) abort();
    });
  });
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
  if (backend != "cuda" && backend != "best" && !cpu::select_instruction_set(backend)) return 2;
  fprintf(stderr, "%s", backend == "cuda" ? "cuda" : cpu::instruction_set().c_str());
  for (int64_t jobs = next(); jobs > 0; --jobs) {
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
    backend == "cuda" ? run_cuda(job, batch) : run_cpu(job, batch);
    for (const auto& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
  }
}
