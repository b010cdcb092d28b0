#include "ops/call.h"

#include <algorithm>
#include <cmath>

#include "ops/backend.h"
#include "ops/numbers.h"
#include "ops/overlap.h"
#include "ops/pieces.h"

namespace zogx::ops {
namespace {

template <class List>
bool is_given(const List* list) {
  return list && !list->empty();
}

template <class List>
void check_length(const List* list, const char* name, size_t expected, size_t tensors) {
  if (is_given(list) && list->size() != expected) {
    refuse(name, " has ", list->size(), " entries for ", tensors, " tensors; give ", expected);
  }
}

bool same_sizes(const Operand& a, const Operand& b, int64_t skipped) {
  return a.dims == b.dims + skipped && std::equal(b.sizes, b.sizes + b.dims, a.sizes + skipped);
}

// Then each element is read before it is written, by the same thread.
bool is_same_view(const Operand& out, const Operand& in) {
  if (out.data != in.data || out.size != in.size) return false;
  for (int64_t back = 1; back <= in.dims; ++back) {
    const bool steps = in.sizes[in.dims - back] > 1;
    if (steps && in.strides[in.dims - back] != out.strides[out.dims - back]) return false;
  }
  return true;
}

class Checked {
 public:
  explicit Checked(const Call& call) : call_(call), count_(call.out->size()) {
    with_rule<float>(call.job.rule, call.job.coefficients, true,
                     [&](auto rule) { moments_ = decltype(rule)::kMoments; });
    check_length(call.in, "params", count_, count_);
    check_length(call.leaves, "leaves", count_, count_);
    check_length(call.offsets, "offsets", count_, count_);
    check_length(call.factors, "factors", 2 * count_, count_);
    if ((call.moments ? call.moments->size() : 0) != moments_ * count_) {
      refuse("this rule needs ", moments_, " moments for each tensor");
    }
    // Never outgrown, since entries point into it.
    operands_.reserve(count_ * (2 + moments_ + 2 * is_given(call.factors)) + 4);
    exclusive_.reserve(operands_.capacity());
    entries_.reserve(count_);
    for (size_t i = 0; i < count_; ++i) add_entry(i);
    for (const auto& [tensor, name] : {std::pair{&call.seed, "seed"},
                                       {&call.scale, "scale"},
                                       {&call.weights, "weights"},
                                       {&call.enabled, "enabled"}}) {
      if (*tensor) exclusive_.push_back(read(**tensor, {name}, false));
    }
    check_overlap(exclusive_);
  }

  void run() const {
    std::vector<Numbers> numbers;  // all moved before the first write
    std::vector<std::pair<size_t, Dtype>> groups;
    for (const Entry& entry : entries_) {
      if (entry.out->size == 0) continue;
      const auto on_device = [&](const Numbers& n) { return n.device == entry.out->device; };
      const size_t at = std::find_if(numbers.begin(), numbers.end(), on_device) - numbers.begin();
      if (at == numbers.size()) numbers.emplace_back(call_, entry.out->device);
      const std::pair group{at, entry.out->dtype()};
      if (std::find(groups.begin(), groups.end(), group) == groups.end()) groups.push_back(group);
    }
    for (const auto& [at, dtype] : groups) run_group(numbers[at], dtype);
  }

 private:
  const Operand* read(const Tensor& tensor, Name name, bool written) {
    return &operands_.emplace_back(tensor, name, written);
  }

  void add_entry(size_t i) {
    Entry entry{};
    entry.stacked = call_.stacked;
    const Operand& out = *(entry.out = read((*call_.out)[i], {call_.out_name, int64_t(i)}, true));
    exclusive_.push_back(&out);
    out.dtype();
    require_backend(out.device);
    if (call_.stacked && (out.dims == 0 || out.sizes[0] != call_.job.points)) {
      refuse(out.name, " is ", out.describe(), ", and must have ", call_.job.points, " rows");
    }
    entry.size = call_.stacked ? out.size / call_.job.points : out.size;
    if (call_.in) entry.in = call_.in->empty() ? &out : read_input(i, out);

    const int64_t leaf = is_given(call_.leaves) ? (*call_.leaves)[i] : int64_t(i);
    if (leaf < 0 || leaf >= kLeafLimit) {
      refuse("leaves[", i, "] is ", leaf, "; leaf numbers lie in [0, 2**32)");
    }
    entry.leaf = uint32_t(leaf);
    entry.offset = is_given(call_.offsets) ? (*call_.offsets)[i] : 0;
    if (entry.offset < 0 || entry.offset > kElementLimit - entry.size) {
      refuse("offsets[", i, "] is ", entry.offset, " for a tensor of ", entry.size,
             " elements; element numbers lie in [0, 2**56)");
    }
    for (size_t m = 0; m < moments_; ++m) entry.moments[m] = read_moment(i * moments_ + m, out);
    if (is_given(call_.factors)) low_ranks_.push_back(read_factors(i, entry));
    entries_.push_back(entry);
  }

  const Operand* read_input(size_t i, const Operand& out) {
    const Operand& in = *read((*call_.in)[i], {"params", int64_t(i)}, false);
    if (in.type != out.type || in.device != out.device || !same_sizes(out, in, call_.stacked)) {
      refuse(out.name, " is ", out.describe(), ", but ", in.name, " is ", in.describe(),
             "; make them alike");
    }
    if (!is_same_view(out, in)) exclusive_.push_back(&in);
    return &in;
  }

  const Operand* read_moment(size_t i, const Operand& out) {
    const Operand& moment = *read((*call_.moments)[i], {"moments", int64_t(i)}, true);
    const Dtype wanted = out.dtype() == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
    if (moment.dtype() != wanted || moment.device != out.device || !moment.contiguous ||
        !moment.is_aligned() || !same_sizes(moment, out, 0)) {
      refuse(moment.name, " is ", moment.describe(), ", and does not fit a parameter that is ",
             out.describe(), "; it must be contiguous, and float32 unless that is float64");
    }
    exclusive_.push_back(&moment);
    return &moment;
  }

  LowRank read_factors(size_t i, const Entry& entry) {
    const Operand* sides[2];
    for (size_t side = 0; side < 2; ++side) {
      const size_t at = 2 * i + side;
      const Operand& f =
          *(sides[side] = read((*call_.factors)[at], {"factors", int64_t(at)}, false));
      if (f.dtype() != Dtype::kFloat32 || f.device != entry.out->device || !f.contiguous ||
          !f.is_aligned() || f.dims != 3 || f.sizes[0] != call_.job.samples ||
          f.sizes[1] != sides[0]->sizes[1] || f.sizes[1] < 1 || f.sizes[2] > INT32_MAX) {
        refuse(f.name, " is ", f.describe(), "; it must be contiguous float32 of shape [",
               call_.job.samples, ", rank, length] on its matrix's device");
      }
      exclusive_.push_back(&f);
    }
    const int64_t rank = sides[0]->sizes[1], rows = sides[0]->sizes[2];
    const int64_t columns = sides[1]->sizes[2];
    if (entry.offset + entry.size > rows * columns) {
      refuse(entry.out->name, " reaches past the ", rows, " x ", columns, " matrix of its factors");
    }
    return {reinterpret_cast<const float*>(sides[0]->data),
            reinterpret_cast<const float*>(sides[1]->data),
            rank,
            rows,
            columns,
            float(1 / std::sqrt(double(rank)))};
  }

  void run_group(const Numbers& numbers, Dtype dtype) const {
    Job job = numbers.job;
    Pieces pieces;
    if (low_ranks_.empty()) pieces.reserve(count_);
    for (size_t i = 0; i < count_; ++i) {
      const Operand& out = *entries_[i].out;
      if (out.size == 0 || out.device != numbers.device || out.dtype() != dtype) continue;
      pieces.add(entries_[i]);
      if (low_ranks_.empty()) continue;
      job.low_rank = low_ranks_[i];  // a job has the factors of one matrix
      run_batch(job, pieces.batch(dtype), numbers.device);
      pieces = {};
    }
    if (low_ranks_.empty()) run_batch(job, pieces.batch(dtype), numbers.device);
  }

  const Call& call_;
  size_t count_, moments_ = 0;
  std::vector<Operand> operands_;
  std::vector<const Operand*> exclusive_;  // those that no output may overlap
  std::vector<Entry> entries_;
  std::vector<LowRank> low_ranks_;
};

}  // namespace

void address(Job& job, int64_t distribution, int64_t first_sample, int64_t samples) {
  if (distribution < 0 || distribution >= kDistributions) {
    refuse("there is no distribution number ", distribution);
  }
  if (first_sample < 0 || first_sample > kSampleLimit - std::max<int64_t>(samples, 1)) {
    refuse("the call needs ", samples, " sample(s) from number ", first_sample,
           " on; sample numbers lie in [0, 2**32)");
  }
  job.distribution = uint32_t(distribution);
  job.first_sample = uint32_t(first_sample);
  job.samples = samples;
}

void run(const Call& call) {
  check_numbers(call);
  const Checked checked(call);
  if (call.job.samples > 0) checked.run();
}

}  // namespace zogx::ops
