// Writes the stream's raw words without end, for an outside battery of tests. Each call is followed
// by the same one of the neighbouring seeds, samples and leaves, four of each.
//
//   g++ -O2 -std=c++17 -Icsrc tests/native/words.cpp -o words && ./words | dieharder -g 200 -d 0
#include <cstdio>

#include "core/stream.h"

int main() {
  zogx::PhiloxOutput<uint32_t> outputs[64];
  for (uint64_t call = 0;; ++call) {
    for (uint32_t i = 0; i < 64; ++i) {
      outputs[i] = zogx::Stream{i % 4, zogx::Purpose::kNoise, 0, i / 4 % 4, i / 16}.call(call);
    }
    if (fwrite(outputs, sizeof outputs, 1, stdout) != 1) return 0;
  }
}
