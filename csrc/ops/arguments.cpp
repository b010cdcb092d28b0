#include "ops/arguments.h"

#include <algorithm>

#include "ops/backend.h"
#include "ops/overlap.h"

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

// Then each element is read before it is written, by the same thread.
bool is_same_view(const Operand& out, const Operand& in) {
  if (out.data != in.data || out.size != in.size) return false;
  for (int64_t back = 1; back <= in.dims; ++back) {
    const bool steps = in.sizes[in.dims - back] > 1;
    if (steps && in.strides[in.dims - back] != out.strides[out.dims - back]) return false;
  }
  return true;
}

}  // namespace

Checked::Checked(const Arguments& arguments, int64_t samples, size_t moments, int64_t low_rank)
    : arguments_(arguments), samples_(samples), moments_(moments), low_rank_(low_rank) {
  const size_t count = arguments.out->size();
  check_length(arguments.in, "params", count, count);
  check_length(arguments.leaves, "leaves", count, count);
  check_length(arguments.offsets, "offsets", count, count);
  check_length(arguments.heights, "heights", count, count);
  check_length(arguments.factors, "factors", 2 * count, count);
  if ((arguments.moments ? arguments.moments->size() : 0) != moments * count) {
    refuse("this rule needs ", moments, " moments for each tensor");
  }
  // Never outgrown, since entries point into it.
  operands_.reserve(count * (2 + moments + 2 * is_given(arguments.factors)) + 4);
  exclusive_.reserve(operands_.capacity());
  entries_.reserve(count);
  for (size_t i = 0; i < count; ++i) add_entry(i);
}

void Checked::add_numbers(MaybeTensor tensor, const char* name) {
  if (tensor) exclusive_.push_back(read(*tensor, {name}, false));
}

const std::vector<Entry>& Checked::finish() const {
  check_overlap(exclusive_);
  return entries_;
}

const Operand* Checked::read(Ref tensor, Name name, bool written) {
  return &operands_.emplace_back(tensor, name, written);
}

void Checked::add_entry(size_t i) {
  Entry entry{};
  entry.stacked = arguments_.rows > 0;
  const Operand& out =
      *(entry.out = read((*arguments_.out)[i], {arguments_.out_name, int64_t(i)}, true));
  exclusive_.push_back(&out);
  out.dtype();
  require_backend(out.device);
  if (entry.stacked && (out.dims == 0 || out.sizes[0] != arguments_.rows)) {
    refuse(out.name, " is ", out.describe(), ", and must have ", arguments_.rows, " rows");
  }
  entry.size = entry.stacked ? out.size / arguments_.rows : out.size;
  if (arguments_.in) entry.in = arguments_.in->empty() ? &out : read_input(i, out);

  const int64_t leaf = is_given(arguments_.leaves) ? (*arguments_.leaves)[i] : int64_t(i);
  if (leaf < 0 || leaf >= kLeafLimit) {
    refuse("leaves[", i, "] is ", leaf, "; leaf numbers lie in [0, 2**32)");
  }
  entry.leaf = uint32_t(leaf);
  entry.offset = is_given(arguments_.offsets) ? (*arguments_.offsets)[i] : 0;
  if (entry.offset < 0 || entry.offset > kElementLimit - entry.size) {
    refuse("offsets[", i, "] is ", entry.offset, " for a tensor of ", entry.size,
           " elements; element numbers lie in [0, 2**56)");
  }
  for (size_t m = 0; m < moments_; ++m) entry.moments[m] = read_moment(i * moments_ + m, entry);
  if (is_given(arguments_.factors)) entry.factors = read_factors(i, entry);
  if (low_rank_ > 0 && out.dims == 2) entry.factors = measure_matrix(i, entry);
  entries_.push_back(entry);
}

const Operand* Checked::read_input(size_t i, const Operand& out) {
  const Operand& in = *read((*arguments_.in)[i], {"params", int64_t(i)}, false);
  if (in.type != out.type || in.device != out.device || !out.ends_like(in, arguments_.rows > 0)) {
    refuse(out.name, " is ", out.describe(), ", but ", in.name, " is ", in.describe(),
           "; make them alike");
  }
  if (!is_same_view(out, in)) exclusive_.push_back(&in);
  return &in;
}

const Operand* Checked::read_moment(size_t i, const Entry& entry) {
  const Operand& out = *entry.out;
  const Name name{arguments_.has_sigmas ? "sigmas" : "moments", int64_t(i)};
  const Operand& moment = *read((*arguments_.moments)[i], name, !arguments_.has_sigmas);
  const Dtype wanted = out.dtype() == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
  if (moment.dtype() != wanted || moment.device != out.device || !moment.contiguous ||
      !moment.is_aligned() || !out.ends_like(moment, entry.stacked)) {
    refuse(moment.name, " is ", moment.describe(), ", and does not fit a parameter that is ",
           out.describe(), "; it must be contiguous, and float32 unless that is float64");
  }
  exclusive_.push_back(&moment);
  return &moment;
}

Factors Checked::read_factors(size_t i, const Entry& entry) {
  const Operand* sides[2];
  for (size_t side = 0; side < 2; ++side) {
    const size_t at = 2 * i + side;
    const Operand& f =
        *(sides[side] = read((*arguments_.factors)[at], {"factors", int64_t(at)}, false));
    if (f.dtype() != Dtype::kFloat32 || f.device != entry.out->device || !f.contiguous ||
        !f.is_aligned() || f.dims != 3 || f.sizes[0] != samples_ ||
        f.sizes[1] != sides[0]->sizes[1] || f.sizes[1] < 1 || f.sizes[2] > INT32_MAX) {
      refuse(f.name, " is ", f.describe(), "; it must be contiguous float32 of shape [", samples_,
             ", rank, length] on its matrix's device");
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
          low_rank_scale(rank)};
}

Factors Checked::measure_matrix(size_t i, const Entry& entry) const {
  const Operand& out = *entry.out;
  const int64_t rows = is_given(arguments_.heights) ? (*arguments_.heights)[i] : out.sizes[0];
  const int64_t columns = out.sizes[1];
  if (rows < 0 || rows > INT32_MAX || columns > INT32_MAX) {
    refuse(out.name, " is ", out.describe(), "; low-rank noise needs sides below 2**31");
  }
  if (entry.size > 0 && (entry.offset % columns || entry.offset + entry.size > rows * columns)) {
    refuse(out.name, " is no run of whole rows of a ", rows, " x ", columns, " matrix");
  }
  return {nullptr, nullptr, low_rank_, rows, columns, low_rank_scale(low_rank_)};
}

}  // namespace zogx::ops
