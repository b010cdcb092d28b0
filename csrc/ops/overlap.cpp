#include "ops/overlap.h"

#include <algorithm>

namespace zogx::ops {
namespace {

struct Span {
  int32_t device;
  uintptr_t begin, end;
  const Operand* operand;
};

// True if each axis steps over all the finer ones, so that no two elements can meet.
bool is_nested(const Operand& operand) {
  if (operand.contiguous) return true;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int64_t axis = 0; axis < operand.dims; ++axis) {
    if (operand.sizes[axis] > 1) axes.emplace_back(operand.strides[axis], operand.sizes[axis]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t last = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= last) return false;
    last += stride * (size - 1);
  }
  return true;
}

// Visits the address of each element until `visit` returns true, and says whether it did.
template <class Visit>
bool any_element(const Operand& operand, int64_t axis, uintptr_t at, const Visit& visit) {
  if (axis == operand.dims) return visit(at);
  const bool repeats = operand.strides[axis] == 0 && !operand.written;
  for (int64_t i = 0; i < (repeats ? 1 : operand.sizes[axis]); ++i) {
    const uintptr_t next = at + i * operand.strides[axis] * operand.width;
    if (any_element(operand, axis + 1, next, visit)) return true;
  }
  return false;
}

// The slow way, for spans that meet: a bit for each cell of memory that is written.
void check_elements(Span* first, Span* last, uintptr_t end) {
  const uintptr_t begin = first->begin;
  int64_t cell = 8;
  for (const Span* span = first; span != last; ++span) {
    cell = smaller(cell, span->operand->is_aligned() ? span->operand->width : 1);
  }
  std::vector<bool> taken((end - begin) / cell);
  std::stable_partition(first, last, [](const Span& span) { return span.operand->written; });
  for (const Span* span = first; span != last; ++span) {
    const Operand& operand = *span->operand;
    const bool meets = any_element(operand, 0, span->begin - begin, [&](uintptr_t at) {
      for (uintptr_t i = at / cell; i < (at + operand.width) / cell; ++i) {
        if (taken[i]) return true;
        if (operand.written) taken[i] = true;
      }
      return false;
    });
    if (!meets) continue;
    if (!operand.written) {
      refuse(operand.name, " overlaps a tensor that is written; pass a .clone() of it");
    }
    refuse(operand.name,
           " overlaps itself or another tensor that is written, as expanded and tied tensors do; "
           "give each output its own memory, and list a tied tensor once");
  }
}

}  // namespace

void check_overlap(const std::vector<const Operand*>& operands) {
  std::vector<Span> spans;
  spans.reserve(operands.size());
  for (const Operand* operand : operands) {
    const auto begin = reinterpret_cast<uintptr_t>(operand->data);
    if (operand->size > 0)
      spans.push_back({operand->device, begin, begin + operand->extent, operand});
  }
  std::sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) {
    return a.device != b.device ? a.device < b.device : a.begin < b.begin;
  });
  for (Span *first = spans.data(), *stop = first + spans.size(), *last; first != stop;
       first = last) {
    uintptr_t end = first->end;
    bool written = first->operand->written;
    for (last = first + 1; last != stop && last->device == first->device && last->begin < end;
         ++last) {
      end = std::max(end, last->end);
      written |= last->operand->written;
    }
    if (written && (last - first > 1 || !is_nested(*first->operand))) {
      check_elements(first, last, end);
    }
  }
}

}  // namespace zogx::ops
