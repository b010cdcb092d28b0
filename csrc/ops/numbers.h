// A call's seed, scale and weights, where the kernels of one device can read them.
#pragma once

#include "ops/operand.h"

namespace zogx::ops {

void check_seed(const MaybeTensor& seed);
void check_real(const MaybeTensor& tensor, const char* name, int64_t dims);

// Numbers on the host travel as kernel arguments, and those on the device are read there. So
// nothing waits for a GPU unless a number is on one and its tensors are not.
class Numbers {
 public:
  explicit Numbers(int32_t device) : device_(device) {}

  // Without a tensor, the number keeps its value.
  void place(const MaybeTensor& tensor, Number<uint64_t>& seed);
  void place(const MaybeTensor& tensor, Number<double>& number);
  void place_weights(const Tensor& weights, SumsJob& job);
  void place_weights(const double* on_host, SumsJob& job);

  // As a plain array of the type, on the host if it was there, and else on this device.
  const Tensor& array(const Tensor& tensor, torch::headeronly::ScalarType type);

 private:
  template <class T>
  void place(const Tensor& array, Number<T>& number);

  int32_t device_;
  Tensors kept_;
};

}  // namespace zogx::ops
