// Describes tensors of any layout as the pieces that the kernels take.
#pragma once

#include "ops/operand.h"

namespace zogx::ops {

// One tensor's part in a call. `out` has one more axis than the tensor, the first, if `stacked`.
struct Entry {
  const Operand* out;
  const Operand* in;  // null if nothing is read
  const Operand* moments[kMaxMoments];
  bool stacked;
  int64_t size;
  int64_t offset;
  uint32_t leaf;
  Factors factors;  // of low-rank noise; for sums, only the sizes
};

class Pieces {
 public:
  void add(const Entry& entry);
  void reserve(size_t count) { pieces_.reserve(count); }
  Batch batch(Dtype dtype) const {
    return {dtype, pieces_.data(), int64_t(pieces_.size()), shapes_.data()};
  }

 private:
  struct Axis {
    int64_t size, stride[2];
  };
  void add_strided(Piece piece, const Axis* axes, int count, int64_t width);

  std::vector<Piece> pieces_;
  std::vector<Shape> shapes_;
};

}  // namespace zogx::ops
