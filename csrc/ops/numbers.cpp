#include "ops/numbers.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "ops/backend.h"

namespace zogx::ops {

using torch::headeronly::DeviceType;
using torch::headeronly::ScalarType;
using torch::stable::Device;

void check_seed(const MaybeTensor& seed) {
  if (seed && (seed->dim() != 0 || seed->scalar_type() != ScalarType::Long)) {
    refuse("seed is a tensor of type ", torch::headeronly::toString(seed->scalar_type()), " with ",
           seed->dim(), " axes; pass an int or a 0-dim int64 tensor");
  }
}

void check_real(const MaybeTensor& tensor, const char* name, int64_t dims) {
  if (!tensor) return;
  if (tensor->dim() != dims) {
    refuse(name, " has ", tensor->dim(), " axes; pass a tensor with ", dims);
  }
  const ScalarType type = tensor->scalar_type();
  if (type == ScalarType::ComplexHalf || type == ScalarType::ComplexFloat ||
      type == ScalarType::ComplexDouble) {
    refuse(name, " is complex; pass a real tensor");
  }
}

const Tensor& Numbers::array(const Tensor& tensor, ScalarType type) {
  Tensor ready = tensor;
  if (ready.scalar_type() != type) ready = torch::stable::to(ready, type);
  if (!ready.is_contiguous()) ready = torch::stable::contiguous(ready);
  if (reinterpret_cast<uintptr_t>(ready.const_data_ptr()) % 8) ready = torch::stable::clone(ready);
  if (!ready.is_cpu() && device_ == kHost) {
    ready = torch::stable::to(ready, Device(DeviceType::CPU));
  } else if (!ready.is_cpu() && ready.get_device_index() != device_) {
    ready = torch::stable::to(ready, Device(DeviceType::CUDA, device_), true);
  }
  return kept_.emplace_back(ready);
}

template <class T>
void Numbers::place(const Tensor& array, Number<T>& number) {
  const T* at = static_cast<const T*>(array.const_data_ptr());
  number = array.is_cpu() ? Number<T>{*at} : Number<T>{{}, at};
}

void Numbers::place(const MaybeTensor& tensor, Number<uint64_t>& seed) {
  if (tensor) place<uint64_t>(array(*tensor, ScalarType::Long), seed);
}

void Numbers::place(const MaybeTensor& tensor, Number<double>& number) {
  if (tensor) place<double>(array(*tensor, ScalarType::Double), number);
}

void Numbers::place_weights(const Tensor& weights, SumsJob& job) {
  const Tensor& ready = array(weights, ScalarType::Double);
  const double* at = static_cast<const double*>(ready.const_data_ptr());
  if (ready.is_cpu()) return place_weights(at, job);
  job.weights_at = at;
}

void Numbers::place_weights(const double* on_host, SumsJob& job) {
  const int64_t count = job.weight_count();
  if (count <= kInlineWeights) {
    std::copy_n(on_host, count, job.weights);
  } else if (device_ == kHost) {
    job.weights_at = on_host;
  } else {
    const Tensor& room = kept_.emplace_back(torch::stable::empty(
        {count}, ScalarType::Double, std::nullopt, Device(DeviceType::CUDA, device_)));
    double* at = static_cast<double*>(room.mutable_data_ptr());
    upload(at, on_host, count, device_);
    job.weights_at = at;
  }
}

}  // namespace zogx::ops
