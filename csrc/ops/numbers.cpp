#include "ops/numbers.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

namespace zogx::ops {
namespace {

using torch::headeronly::DeviceType;
using torch::headeronly::ScalarType;

void check_real(const std::optional<Tensor>& tensor, const char* name, int64_t dims) {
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

}  // namespace

void check_numbers(const Call& call) {
  if (call.seed && (call.seed->dim() != 0 || call.seed->scalar_type() != ScalarType::Long)) {
    refuse("seed is a tensor of type ", torch::headeronly::toString(call.seed->scalar_type()),
           " with ", call.seed->dim(), " axes; pass an int or a 0-dim int64 tensor");
  }
  check_real(call.scale, "scale", 0);
  check_real(call.weights, "weights", 1);
  check_real(call.enabled, "enabled", 0);
}

// Returns where the device finds the values, or null if they were copied into `room`.
template <class T>
const T* Numbers::place(const Tensor& tensor, T* room, int64_t capacity) {
  constexpr ScalarType kType = std::is_same_v<T, double> ? ScalarType::Double : ScalarType::Long;
  Tensor ready = tensor;
  if (ready.scalar_type() != kType) ready = torch::stable::to(ready, kType);
  if (!ready.is_contiguous()) ready = torch::stable::contiguous(ready);
  if (reinterpret_cast<uintptr_t>(ready.const_data_ptr()) % sizeof(T)) {
    ready = torch::stable::clone(ready);
  }
  const int32_t home = ready.is_cpu() ? kHost : ready.get_device_index();
  if (home == kHost && ready.numel() <= capacity) {
    std::copy_n(static_cast<const T*>(ready.const_data_ptr()), ready.numel(), room);
    return nullptr;
  }
  if (home != device && device == kHost) {
    ready = torch::stable::to(ready, torch::stable::Device(DeviceType::CPU));
  } else if (home != device) {
    // The driver stages pageable memory before it returns, but reads pinned memory later, when the
    // caller may have changed it. A clone is pageable.
    if (home == kHost) ready = torch::stable::clone(ready);
    ready = torch::stable::to(ready, torch::stable::Device(DeviceType::CUDA, device), true);
  }
  return static_cast<const T*>(kept_.emplace_back(ready).const_data_ptr());
}

Numbers::Numbers(const Call& call, int32_t device) : device(device), job(call.job) {
  if (call.seed) {
    int64_t seed = 0;
    job.seed_at = place(*call.seed, &seed, 1);
    job.seed = uint64_t(seed);
  }
  if (call.scale) job.scale_at = place(*call.scale, &job.scale, 1);
  if (call.enabled) job.enabled_at = place(*call.enabled, &job.enabled_value, 1);

  const std::vector<double>& weights = call.host_weights;
  if (call.weights) {
    job.weights_at = place(*call.weights, job.weights, kInlineWeights);
  } else if (weights.size() <= kInlineWeights) {
    std::copy(weights.begin(), weights.end(), job.weights);
  } else if (device == kHost) {
    job.weights_at = weights.data();
  } else {
    const Tensor copy = torch::stable::empty({job.samples}, ScalarType::Double, std::nullopt,
                                             torch::stable::Device(DeviceType::CPU));
    std::copy(weights.begin(), weights.end(), static_cast<double*>(copy.mutable_data_ptr()));
    job.weights_at = place(copy, job.weights, 0);
  }
}

}  // namespace zogx::ops
