#include "ops/numbers.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "ops/backend.h"

namespace zogx::ops {

using torch::headeronly::DeviceType;
using torch::headeronly::ScalarType;
using torch::stable::Device;

void check_seed(MaybeTensor seed) {
  if (seed && (seed->dims() != 0 || seed->type() != aoti_torch_dtype_int64())) {
    refuse("seed is a tensor of type ", torch::headeronly::toString(seed->owned().scalar_type()),
           " with ", seed->dims(), " axes; pass an int or a 0-dim int64 tensor");
  }
}

void check_real(MaybeTensor tensor, const char* name, int64_t dims) {
  if (!tensor) return;
  if (dims >= 0 && tensor->dims() != dims) {
    refuse(name, " has ", tensor->dims(), " axes; pass a tensor with ", dims);
  }
  const int32_t type = tensor->type();
  if (type == aoti_torch_dtype_complex32() || type == aoti_torch_dtype_complex64() ||
      type == aoti_torch_dtype_complex128()) {
    refuse(name, " is complex; pass a real tensor");
  }
}

Operand Numbers::array(const Operand& given, bool widens) {
  const bool moves = given.device != kHost && given.device != device_;
  if (!widens && !moves && given.contiguous && given.is_aligned()) return given;
  Tensor ready = given.tensor.owned();
  try {
    if (widens) ready = torch::stable::to(ready, ScalarType::Double);
    if (!ready.is_contiguous()) ready = torch::stable::contiguous(ready);
  } catch (const std::runtime_error&) {
    if (!given.is_floating()) throw;  // torch may not convert its type
    throw OutOfMemory(given.device == kHost);
  }
  if (!Operand(ready, given.name, false).is_aligned()) ready = torch::stable::clone(ready);
  if (moves && device_ == kHost) ready = torch::stable::to(ready, Device(DeviceType::CPU));
  if (moves && device_ != kHost) {
    ready = torch::stable::to(ready, Device(DeviceType::CUDA, device_), true);
  }
  return Operand(kept_.emplace_back(ready), given.name, false);
}

Operand Numbers::floats(const Operand& given) { return array(given, !given.is_floating()); }

Numbers::Doubles Numbers::doubles(const Operand& given) {
  const bool is_wide = given.is_floating() && given.dtype() == Dtype::kFloat64;
  const bool widens_here = !is_wide && given.is_floating() && given.device == kHost;
  const Operand ready = array(given, !is_wide && !widens_here);
  if (!widens_here) return {reinterpret_cast<const double*>(ready.data), ready.device == kHost};
  const Fresh wide({ready.size}, Dtype::kFloat64, kHost);  // in a fraction of torch's time
  kept_.push_back(wide.tensor);
  with_dtype(ready.dtype(), [&](auto type) {
    const auto* from = reinterpret_cast<const decltype(type)*>(ready.data);
    std::transform(from, from + ready.size, wide.data<double>(), [](auto x) { return widen(x); });
  });
  return {wide.data<double>(), true};
}

void Numbers::place(MaybeTensor tensor, Number<uint64_t>& seed) {
  if (!tensor) return;
  const Operand ready = array(Operand(*tensor, {"seed"}, false), false);
  const auto* at = reinterpret_cast<const uint64_t*>(ready.data);
  seed = ready.device == kHost ? Number<uint64_t>{*at} : Number<uint64_t>{{}, at};
}

void Numbers::place(MaybeTensor tensor, Number<double>& number) {
  if (!tensor) return;
  const Operand given(*tensor, {"a number"}, false);
  if (given.size == 0) refuse("a tensor that should hold a number is empty");
  const auto [at, on_host] = doubles(given);
  number = on_host ? Number<double>{*at} : Number<double>{{}, at};
}

void Numbers::place_weights(Ref weights, SumsJob& job) {
  const auto [at, on_host] = doubles(Operand(weights, {"weights"}, false));
  if (on_host) return place_weights(at, job);
  job.weights_at = at;
}

void Numbers::place_weights(const double* on_host, SumsJob& job) {
  const int64_t count = job.weight_count();
  if (count <= kInlineWeights) {
    std::copy_n(on_host, count, job.weights);
  } else if (device_ == kHost) {
    job.weights_at = on_host;
  } else {
    const Fresh room({count}, Dtype::kFloat64, device_);
    kept_.push_back(room.tensor);
    upload(room.data<double>(), on_host, count, device_);
    job.weights_at = room.data<double>();
  }
}

}  // namespace zogx::ops
