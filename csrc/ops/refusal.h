// How an operator turns down its arguments.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace zogx::ops {

struct Refusal : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

// A direct call raises this as torch.OutOfMemoryError. Torch's C interface drops the cause of a
// failed allocation, and callers that retry with less also look for these words.
struct OutOfMemory : std::runtime_error {
  explicit OutOfMemory(bool on_host)
      : runtime_error(std::string(on_host ? "CPU" : "CUDA") +
                      " out of memory. Use fewer members or samples at once, or a smaller batch.") {
  }
};

// Newer releases of torch drop an exception's type, so Python asks here whether it was a refusal.
inline std::string& last_refusal() {
  thread_local std::string message;
  return message;
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts) << ". Nothing was written.";
  throw Refusal(last_refusal() = message.str());
}

}  // namespace zogx::ops
