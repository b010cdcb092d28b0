#include "ops/host.h"

#include <cmath>
#include <mutex>

#include "cpu/work.h"
#include "ops/backend.h"

namespace zogx::ops {
namespace {

void require(bool holds) {
  if (!holds) throw Refusal("these tensors have no quicker way");
}

Operand plain(Ref tensor) {
  const Operand x(tensor, {"x"}, false);
  require(x.device == kHost && x.is_row_major() && x.is_aligned());
  return x;
}

// A tensor of this type, with the shape of `other` less its first `skipped` axes.
template <class T>
const T* array(Ref tensor, int32_t type, const Operand& other, int64_t skipped = 0) {
  const Operand x = plain(tensor);
  require(x.type == type && other.ends_like(x, skipped));
  return reinterpret_cast<const T*>(x.data);
}

// Calls body(values) with the elements of a float32 or float64 tensor.
template <class Body>
void with_values(const Operand& x, const Body& body) {
  require(x.dtype() == Dtype::kFloat32 || x.dtype() == Dtype::kFloat64);
  if (x.width == 4) return body(reinterpret_cast<const float*>(x.data));
  body(reinterpret_cast<const double*>(x.data));
}

// Calls body(row, width) for each row of axis 0, on torch's threads.
template <class Body>
void each_row(const Operand& x, const Body& body) {
  require(x.dims > 0 && x.size > 0);
  const int64_t width = x.size / x.sizes[0];
  share_out(x.sizes[0], ceil_div(kElementsPerThread, width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row, width);
  });
}

}  // namespace

double largest(Ref tensor) {
  const Operand x = plain(tensor);
  const Dtype dtype = x.dtype();
  double found = 0;
  std::mutex mutex;
  share_out(x.size, kElementsPerThread, [&](int64_t begin, int64_t end) {
    const double size = cpu::largest(dtype, x.data + begin * x.width, end - begin);
    const std::lock_guard lock(mutex);
    if (std::isnan(size) || size > found) found = size;
  });
  return found;
}

Tensor copied(Ref tensor) {
  const Operand x = plain(tensor);
  require(x.is_floating());
  const Fresh copy(x);
  share_out(x.extent, kElementsPerThread * x.width, [&](int64_t begin, int64_t end) {
    std::copy(x.data + begin, x.data + end, copy.data<char>() + begin);
  });
  return copy.tensor;
}

std::vector<Tensor> empty_stacks(const Tensors& like, int64_t rows) {
  std::vector<Tensor> stacks;
  stacks.reserve(like.size());
  Integers sizes;
  for (const Ref tensor : like) {
    const Operand x(tensor, {"x"}, false);
    require(rows >= 0 || x.is_row_major());
    sizes.assign(rows >= 0, rows);
    sizes.insert(sizes.end(), x.sizes, x.sizes + x.dims);
    stacks.push_back(Fresh(sizes, x.dtype(), x.device).tensor);
  }
  return stacks;
}

std::tuple<Tensor, Tensor> fenchel_young(Ref points, Ref solutions, Ref best, double scale) {
  const Operand x = plain(points), given = plain(best);
  require(x.size > 0);
  const Fresh losses(given), gradient(given);
  with_values(x, [&]<class T>(const T* scores) {
    const T *found = array<T>(solutions, x.type, x), *wanted = array<T>(best, x.type, x, 1);
    constexpr int64_t kTile = 256;
    share_out(given.size, ceil_div(kElementsPerThread, x.sizes[0]),
              [&](int64_t begin, int64_t end) {
                for (; begin < end; begin += kTile) {
                  const int64_t count = smaller(kTile, end - begin);
                  double terms[kTile] = {},
                         gaps[kTile] = {};  // wide, since there may be millions of points
                  for (int64_t at = begin; at < x.size; at += given.size) {
                    for (int64_t i = 0; i < count; ++i) {
                      const T gap = found[at + i] - wanted[begin + i], score = scores[at + i];
                      terms[i] += (gap == 0 && std::abs(score) == T(INFINITY) ? 0 : score) * gap;
                      gaps[i] += gap;
                    }
                  }
                  for (int64_t i = 0; i < count; ++i) {
                    losses.data<T>()[begin + i] = T(terms[i] * scale);
                    gradient.data<T>()[begin + i] = T(gaps[i] * scale);
                  }
                }
              });
  });
  return {losses.tensor, gradient.tensor};
}

std::tuple<Tensor, Tensor> observed(Ref leaf, Ref origin, Ref total, Ref squares, Ref ended) {
  const Operand x = plain(leaf), flags = plain(ended);
  require(flags.type == aoti_torch_dtype_bool() && x.dims > 0 && flags.size == x.sizes[0]);
  const Fresh new_total(x), new_squares(x);
  with_values(x, [&]<class T>(const T* values) {
    const T *from = array<T>(origin, x.type, x), *sum = array<T>(total, x.type, x);
    const T* sum_of_squares = array<T>(squares, x.type, x);
    each_row(x, [&](int64_t row, int64_t width) {
      const bool has_ended = flags.data[row];
      for (int64_t i = row * width; i < (row + 1) * width; ++i) {
        const T offset = has_ended ? 0 : values[i] - from[i];
        new_total.data<T>()[i] = sum[i] + offset;
        new_squares.data<T>()[i] = sum_of_squares[i] + offset * offset;
      }
    });
  });
  return {new_total.tensor, new_squares.tensor};
}

Tensor standardized(Ref leaf, Ref shift, Ref scale) {
  const Operand x = plain(leaf);
  const Fresh out(x);
  with_values(x, [&]<class T>(const T* values) {
    const T *mean = array<T>(shift, x.type, x, 1), *factor = array<T>(scale, x.type, x, 1);
    each_row(x, [&](int64_t row, int64_t width) {
      for (int64_t i = 0; i < width; ++i) {
        const T value = (values[row * width + i] - mean[i]) * factor[i];
        out.data<T>()[row * width + i] = is_finite(value) ? value : 0;
      }
    });
  });
  return out.tensor;
}

std::tuple<Tensor, Tensor, Tensor> rewarded(Ref ended, Ref returns, Ref lengths, Ref reward,
                                            Ref done) {
  const Operand x = plain(reward);
  const char* before = array<char>(ended, aoti_torch_dtype_bool(), x);
  const char* now = array<char>(done, aoti_torch_dtype_bool(), x);
  const double* sums = array<double>(returns, aoti_torch_dtype_float64(), x);
  const int64_t* steps = array<int64_t>(lengths, aoti_torch_dtype_int64(), x);
  const Fresh new_ended(plain(ended)), new_returns(plain(returns)), new_lengths(plain(lengths));
  with_values(x, [&](const auto* rewards) {
    for (int64_t i = 0; i < x.size; ++i) {
      new_ended.data<bool>()[i] = before[i] || now[i];
      new_returns.data<double>()[i] = before[i] ? sums[i] : sums[i] + rewards[i];
      new_lengths.data<int64_t>()[i] = steps[i] + !before[i];
    }
  });
  return {new_ended.tensor, new_returns.tensor, new_lengths.tensor};
}

}  // namespace zogx::ops
