// What Python needs that takes no tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <utility>

#include "build_facts.h"
#include "cpu/work.h"
#include "ops/backend.h"
#include "ops/refusal.h"

PYBIND11_MODULE(_C, m) {
  m.attr("cuda_architectures") = zogx::kCudaArchitectures;
  m.attr("cuda_problem") = zogx::kCudaProblem;
  m.attr("compiler") = zogx::kCompiler;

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

  // The step's own seed, and one for torch's generators.
  m.def("step_seeds", [](uint64_t seed, uint64_t step, uint32_t process_rank) {
    if (step >= uint64_t(zogx::kStepLimit))
      throw pybind11::value_error("the step count is past 2**56");
    const auto output = zogx::Stream{seed, zogx::Purpose::kStepSeed, 0, 0, process_rank}.call(step);
    return std::array{uint64_t(output.word[1]) << 32 | output.word[0],
                      uint64_t(output.word[3]) << 32 | output.word[2]};
  });
}
