// How an operator turns down its arguments.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace zogx::ops {

// Newer releases of torch drop an exception's type, so Python asks here whether it was a refusal.
inline std::string& last_refusal() {
  thread_local std::string message;
  return message;
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts) << ". Nothing was written.";
  throw std::invalid_argument(last_refusal() = message.str());
}

}  // namespace zogx::ops
