#include "ops/call.h"

#include <algorithm>

#include "ops/backend.h"
#include "ops/numbers.h"

namespace zogx::ops {
namespace {

// The entries that can share a batch.
struct Kind {
  int32_t device;
  Dtype dtype;
  bool low_rank;

  explicit Kind(const Entry& entry)
      : device(entry.out->device), dtype(entry.out->dtype()), low_rank(entry.factors.rank > 0) {}
  bool operator==(const Kind&) const = default;
};

// A batch's job, with the tensors that it points into.
template <class Job>
struct Prepared {
  Kind kind;
  Numbers numbers;
  Job job;
};

// Calls place(numbers, job) for each kind of entry. All numbers are moved before the first write.
template <class Job, class Place>
std::vector<Prepared<Job>> prepare(const std::vector<Entry>& entries, const Job& job,
                                   const Place& place) {
  std::vector<Prepared<Job>> batches;
  for (const Entry& entry : entries) {
    const Kind kind(entry);
    const auto is_known = [&](const Prepared<Job>& batch) { return batch.kind == kind; };
    if (entry.size == 0 || std::any_of(batches.begin(), batches.end(), is_known)) continue;
    Prepared<Job>& batch = batches.emplace_back(Prepared<Job>{kind, Numbers(kind.device), job});
    place(batch.numbers, batch.job);
  }
  return batches;
}

template <class Job>
void run_together(const std::vector<Entry>& entries, const Job& job, const Kind& kind) {
  Pieces pieces;
  pieces.reserve(entries.size());
  for (const Entry& entry : entries) {
    if (entry.size > 0 && Kind(entry) == kind) pieces.add(entry);
  }
  run_batch(job, pieces.batch(kind.dtype), kind.device);
}

const float* table_on(int32_t device, MaybeTensor tensor) {
  if (!tensor) return nullptr;
  const Operand table(*tensor, {"table"}, false);
  if (table.dtype() != Dtype::kFloat32 || table.size != Tabulated::kEntries || !table.contiguous ||
      !table.is_aligned() || table.device != device) {
    refuse("table is ", table.describe(), "; give 2**16 float32 numbers on the tensors' device");
  }
  return reinterpret_cast<const float*>(table.data);
}

// A stack, and an output that is not read, is new memory.
void prefer_huge_pages(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) {
    const Operand& out = *entry.out;
    if ((entry.stacked || !entry.in) && out.device == kHost)
      advise_huge_pages(out.data, out.extent);
  }
}

}  // namespace

Noise noise_at(int64_t seed, int64_t distribution, int64_t first_sample, int64_t samples) {
  if (distribution < 0 || distribution >= kDistributions) {
    refuse("there is no distribution number ", distribution);
  }
  if (first_sample < 0 || first_sample > kSampleLimit - std::max<int64_t>(samples, 1)) {
    refuse("the call needs ", samples, " sample(s) from number ", first_sample,
           " on; sample numbers lie in [0, 2**32)");
  }
  return {
      {uint64_t(seed)}, Purpose::kNoise, uint32_t(distribution), uint32_t(first_sample), samples};
}

void run(const PointsCall& call) {
  check_seed(call.seed);
  check_real(call.scale, "scale", 0);
  Checked checked(call, call.job.noise.samples, call.job.by_element);
  checked.add_numbers(call.seed, "seed");
  checked.add_numbers(call.scale, "scale");
  checked.add_numbers(call.table, "table");
  const std::vector<Entry>& entries = checked.finish();
  auto batches = prepare(entries, call.job, [&](Numbers& numbers, PointsJob& job) {
    numbers.place(call.seed, job.noise.seed);
    numbers.place(call.scale, job.scale);
    job.noise.table = table_on(numbers.device(), call.table);
  });
  prefer_huge_pages(entries);
  for (auto& [kind, numbers, job] : batches) {
    if (!kind.low_rank) {
      run_together(entries, job, kind);
      continue;
    }
    for (const Entry& entry : entries) {  // a job has the factors of one matrix
      job.factors = entry.factors;
      if (entry.size > 0 && Kind(entry) == kind) run_together({entry}, job, kind);
    }
  }
}

void run(const SumsCall& call) {
  check_seed(call.seed);
  check_real(call.enabled, "enabled", -1);
  size_t moments = call.job.squares;
  with_rule<float>(call.job.rule, call.job.coefficients,
                   [&](auto rule) { moments += decltype(rule)::kMoments; });
  Checked checked(call, call.job.noise.samples, moments, call.job.low_rank);
  checked.add_numbers(call.seed, "seed");
  checked.add_numbers(call.weights, "weights");
  checked.add_numbers(call.enabled, "enabled");
  checked.add_numbers(call.table, "table");
  const std::vector<Entry>& entries = checked.finish();
  for (const Entry& entry : entries) {
    if (call.job.squares && entry.out->width == 2) refuse("the two sums need float32 or float64");
  }
  if (call.job.noise.samples == 0) return;
  auto batches = prepare(entries, call.job, [&](Numbers& numbers, SumsJob& job) {
    numbers.place(call.seed, job.noise.seed);
    numbers.place(call.enabled, job.enabled);
    job.noise.table = table_on(numbers.device(), call.table);
    if (call.weights) return numbers.place_weights(*call.weights, job);
    numbers.place_weights(call.host_weights, job);
  });
  prefer_huge_pages(entries);
  for (auto& [kind, numbers, job] : batches) {
    if (!kind.low_rank) job.low_rank = 0;
    run_together(entries, job, kind);
  }
}

}  // namespace zogx::ops
