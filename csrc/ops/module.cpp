// The Python module: constants, the choice of a back end, and the direct calls.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <utility>

#include "build_facts.h"
#include "core/job.h"
#include "core/weighing.h"
#include "cpu/work.h"
#include "ops/backend.h"
#include "ops/direct.h"
#include "ops/refusal.h"
#include "ops/signals.h"
#include "ops/stand_ins.h"

PYBIND11_MODULE(_C, m) {
  m.attr("cuda_architectures") = zogx::kCudaArchitectures;
  m.attr("cuda_problem") = zogx::kCudaProblem;
  m.attr("compiler") = zogx::kCompiler;

  // The numbers that the operators take for each choice.
  using namespace pybind11::literals;
  using pybind11::dict;
  using zogx::Nonfinite, zogx::Purpose, zogx::RuleId, zogx::Shaping;
  m.attr("DISTRIBUTIONS") =
      dict("normal"_a = zogx::Normal::kId, "rademacher"_a = zogx::Rademacher::kId,
           "uniform"_a = zogx::Uniform::kId);
  m.attr("NONFINITE") = dict("raise"_a = int(Nonfinite::kRaise), "skip"_a = int(Nonfinite::kSkip),
                             "worst"_a = int(Nonfinite::kWorst));
  dict shapings;
  shapings[pybind11::none()] = int(Shaping::kNone);
  shapings["rank"] = int(Shaping::kRank);
  shapings["std"] = int(Shaping::kStd);
  m.attr("SHAPINGS") = shapings;
  m.attr("PURPOSES") =
      dict("NOISE"_a = int(Purpose::kNoise), "LEFT_FACTOR"_a = int(Purpose::kLeftFactor),
           "RIGHT_FACTOR"_a = int(Purpose::kRightFactor));
  m.attr("RULES") = dict("ASSIGN"_a = int(RuleId::kAssign), "ADD"_a = int(RuleId::kAdd),
                         "SGD"_a = int(RuleId::kSgd), "MOMENTUM"_a = int(RuleId::kMomentum),
                         "ADAM"_a = int(RuleId::kAdam));

  m.attr("MOST_FUSED_RANK") = zogx::kMostFusedRank;
  zogx::ops::define_direct_calls(m);
  zogx::ops::define_signal_blocks(m);
  m.def("replaced", &zogx::ops::replaced);
  m.def("with_weights", &zogx::ops::with_weights);

  m.def("instruction_sets", &zogx::cpu::instruction_sets);
  m.def("instruction_set", &zogx::cpu::instruction_set);
  m.def("select_instruction_set", &zogx::cpu::select_instruction_set);

  m.def("load_cuda", &zogx::ops::load_cuda);
  m.def("refuse_cuda", &zogx::ops::refuse_cuda);
  m.def("take_refusal", [] { return std::exchange(zogx::ops::last_refusal(), {}); });

  // Takes the addresses of a compiled episode kernel and of its job.
  m.def(
      "run_episodes",
      [](uintptr_t play, uintptr_t job, int64_t groups) {
        zogx::ops::run_episodes(reinterpret_cast<void (*)(const void*, int64_t)>(play),
                                reinterpret_cast<const void*>(job), groups);
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());

  // base ** exponent by squaring, since the last bit of pow depends on the C library.
  m.def("power", [](double base, uint64_t exponent) {
    double result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
  });

  // A step's two seeds: for its directions, and for torch's generators. Only the second depends on
  // `stream`, so that ranks can differ in their dropout masks alone.
  m.def("step_seeds", [](uint64_t seed, uint64_t step, uint32_t stream) {
    if (step >= uint64_t(zogx::kStepLimit))
      throw pybind11::value_error("the step count is past 2**56");
    const auto joined = [&](uint32_t leaf, int first) {
      const auto output = zogx::Stream{seed, zogx::Purpose::kStepSeed, 0, 0, leaf}.call(step);
      return uint64_t(output.word[first + 1]) << 32 | output.word[first];
    };
    return std::pair{joined(0, 0), joined(stream, 2)};
  });
}
