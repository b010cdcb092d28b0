#include "ops/pieces.h"

namespace zogx::ops {

void Pieces::add(const Entry& entry) {
  const Operand& out = *entry.out;
  Piece piece{};
  piece.in = entry.in ? entry.in->data : nullptr;
  piece.out = out.data;
  for (int m = 0; m < kMaxMoments; ++m) {
    piece.moment[m] = entry.moments[m] ? entry.moments[m]->data : nullptr;
  }
  piece.size = entry.size;
  piece.first = entry.offset;
  piece.point_stride = entry.stacked ? out.strides[0] : 0;
  piece.leaf = entry.leaf;
  piece.shape = kContiguous;
  piece.rows = int32_t(entry.factors.rows);
  piece.columns = int32_t(entry.factors.columns);
  if (out.contiguous && (!entry.in || entry.in->contiguous)) return pieces_.push_back(piece);

  // Innermost first. An axis that continues the one before it, on both sides, is merged into it.
  std::vector<Axis> axes;
  for (int64_t back = 1; back <= out.dims - entry.stacked; ++back) {
    Axis axis{out.sizes[out.dims - back], {}};
    axis.stride[kOut] = out.strides[out.dims - back];
    axis.stride[kIn] = entry.in ? entry.in->strides[entry.in->dims - back] : axis.stride[kOut];
    if (axis.size == 1) continue;
    const auto continues = [&](Side side) {
      return axis.stride[side] == axes.back().stride[side] * axes.back().size;
    };
    if (!axes.empty() && continues(kIn) && continues(kOut)) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  const bool dense = axes.size() == 1 && axes[0].stride[kIn] == 1 && axes[0].stride[kOut] == 1;
  if (axes.empty() || dense) return pieces_.push_back(piece);
  add_strided(piece, axes.data(), int(axes.size()), out.width);
}

void Pieces::add_strided(Piece piece, const Axis* axes, int count, int64_t width) {
  if (count <= kMaxDims) {
    Shape shape{};
    for (int axis = 0; axis < kMaxDims; ++axis) {
      shape.size[axis] = axis < count ? axes[axis].size : 1;
      for (Side side : {kIn, kOut}) {
        shape.stride[side][axis] = axis < count ? axes[axis].stride[side] : 0;
      }
    }
    piece.shape = int32_t(shapes_.size());
    shapes_.push_back(shape);
    return pieces_.push_back(piece);
  }
  const Axis& outer = axes[count - 1];
  const int64_t moment_width = width == 8 ? 8 : 4;
  piece.size /= outer.size;
  for (int64_t i = 0; i < outer.size; ++i) {
    Piece part = piece;
    if (part.in) part.in = static_cast<const char*>(part.in) + i * outer.stride[kIn] * width;
    part.out = static_cast<char*>(part.out) + i * outer.stride[kOut] * width;
    for (void*& moment : part.moment) {
      if (moment) moment = static_cast<char*>(moment) + i * piece.size * moment_width;
    }
    part.first += i * piece.size;
    add_strided(part, axes, count - 1, width);
  }
}

}  // namespace zogx::ops
