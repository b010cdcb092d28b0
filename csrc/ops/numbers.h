// A call's seed, scale and weights, where the kernels of one device can read them.
#pragma once

#include "ops/operand.h"

namespace zogx::ops {

void check_seed(MaybeTensor seed);
// With `dims` = -1, it may have any number of axes.
void check_real(MaybeTensor tensor, const char* name, int64_t dims);

// Numbers on the host travel as kernel arguments, and those on the device are read there. So
// nothing waits for a GPU unless a number is on one and its tensors are not.
class Numbers {
 public:
  explicit Numbers(int32_t device) : device_(device) {}
  int32_t device() const { return device_; }

  // Without a tensor, the number keeps its value. Of a tensor with several, it takes the first.
  void place(MaybeTensor tensor, Number<uint64_t>& seed);
  void place(MaybeTensor tensor, Number<double>& number);
  void place_weights(Ref weights, SumsJob& job);
  void place_weights(const double* on_host, SumsJob& job);

  struct Doubles {
    const double* at;
    bool on_host;
  };

  // These give plain arrays, on the host if the tensor was there, and else on this device. The
  // first keeps a floating-point tensor's type.
  Operand floats(const Operand& given);
  Doubles doubles(const Operand& given);

 private:
  Operand array(const Operand& given, bool widens);

  int32_t device_;
  std::vector<Tensor> kept_;
};

}  // namespace zogx::ops
