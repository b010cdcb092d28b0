// Gives the operators to torch's dispatcher, which the compiler, modes and subclasses go through.
#include <torch/csrc/stable/library.h>

#include "ops/operators.h"

namespace zogx::ops {
namespace {

// The dispatcher hands over tensors of its own, which an operator then borrows.
template <class T>
struct Given {
  using Type = T;
  static const T& borrow(const T& value) { return value; }
};
template <>
struct Given<Ref> {
  using Type = Tensor;
  static Ref borrow(const Tensor& tensor) { return tensor; }
};
template <>
struct Given<MaybeTensor> {
  using Type = std::optional<Tensor>;
  static MaybeTensor borrow(const Type& tensor) { return tensor; }
};
template <>
struct Given<Tensors> {
  using Type = std::vector<Tensor>;
  static Tensors borrow(const Type& tensors) { return {tensors.begin(), tensors.end()}; }
};

template <auto kOperator>
struct Owning;
template <class Result, class... Parameters, Result (*kOperator)(Parameters...)>
struct Owning<kOperator> {
  static Result call(typename Given<std::decay_t<Parameters>>::Type... arguments) {
    return kOperator(Given<std::decay_t<Parameters>>::borrow(arguments)...);
  }
};

}  // namespace

// Enumerations travel as integers, and seeds in two's complement. A SymInt may change without
// making torch.compile recompile.
STABLE_TORCH_LIBRARY(zogx, m) {
  m.def(
      "noise(Tensor(a!)[] out, SymInt seed, Tensor? seed_at, SymInt sample, int distribution, "
      "int[] leaves, int[] offsets) -> ()");
  m.def(
      "perturb(Tensor(a!)[] out, Tensor[] x, SymInt seed, Tensor? seed_at, float scale, "
      "Tensor? scale_at, SymInt sample, int distribution, int[] leaves, int[] offsets) -> ()");
  m.def(
      "accumulate(Tensor(a!)[] out, SymInt seed, Tensor? seed_at, float[] weights, "
      "Tensor? weights_at, SymInt first_sample, int distribution, int[] leaves, int[] offsets, "
      "bool assign) -> ()");
  m.def(
      "stack(Tensor(a!)[] out, Tensor[] x, SymInt seed, float scale, SymInt first, SymInt rows, "
      "bool mirrored, int distribution, int purpose, int[] leaves, int[] offsets, "
      "Tensor[] factors, Tensor[] sigmas, Tensor? table) -> ()");
  m.def(
      "update(Tensor(a!)[] out, Tensor[] x, Tensor(b!)[] moments, SymInt seed, Tensor weights, "
      "float weight_scale, Tensor? enabled, int rule, float[] coefficients, int distribution, "
      "int low_rank, int[] leaves, int[] offsets, int[] heights) -> ()");
  m.def(
      "both_sums(Tensor(a!)[] first, Tensor(b!)[] second, SymInt seed, float[] weights, "
      "int distribution, int[] leaves) -> ()");
  m.def(
      "row_sums(Tensor(a!) out, Tensor seed, Tensor weights, int distribution, int leaf, Tensor? "
      "table) -> ()");
  m.def("check_writable(Tensor(a!)[] params, Tensor(b!)[] moments) -> ()");
  m.def(
      "weigh(Tensor losses, int baseline, int sides, bool maximize, int nonfinite, int top, "
      "int shaping, float limit) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "slopes(Tensor outputs, Tensor incoming, int baseline, int sides, int row_axes, float "
      "divisor, float factor) -> Tensor");
  m.def("layer(Tensor x, Tensor weight, Tensor? bias) -> Tensor");
  m.def("norm(Tensor x, Tensor scale, Tensor? shift, bool centres, float eps) -> Tensor");
  m.def(
      "add_low_rank(Tensor(a!) out, Tensor x, SymInt seed, int distribution, int rank, int sides, "
      "int first_member, int members, int leaf, float sigma, bool transposed, int bias_leaf, float "
      "bias_sigma) -> ()");
}

// One kernel for every device, since a list may mix them.
STABLE_TORCH_LIBRARY_IMPL(zogx, CompositeExplicitAutograd, m) {
  m.impl("noise", TORCH_BOX(&Owning<noise>::call));
  m.impl("perturb", TORCH_BOX(&Owning<perturb>::call));
  m.impl("accumulate", TORCH_BOX(&Owning<accumulate>::call));
  m.impl("stack", TORCH_BOX(&Owning<stack>::call));
  m.impl("update", TORCH_BOX(&Owning<update>::call));
  m.impl("both_sums", TORCH_BOX(&Owning<both_sums>::call));
  m.impl("row_sums", TORCH_BOX(&Owning<row_sums>::call));
  m.impl("check_writable", TORCH_BOX(&Owning<check_writable>::call));
  m.impl("weigh", TORCH_BOX(&Owning<weigh>::call));
  m.impl("slopes", TORCH_BOX(&Owning<slopes>::call));
  m.impl("layer", TORCH_BOX(&Owning<layer>::call));
  m.impl("norm", TORCH_BOX(&Owning<norm>::call));
  m.impl("add_low_rank", TORCH_BOX(&Owning<add_low_rank>::call));
}

}  // namespace zogx::ops
