// The operations that are longer than an expression.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "machine.h"

namespace ptx {
namespace {

const f32 kNan = __builtin_bit_cast(f32, 0x7fffffffu);

// Rounds to a format with `digits` significant bits, whose largest exponent is `top`.
long double round_to(long double x, Rounding mode, int digits, int top) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int step = std::max(std::ilogb(x), 1 - top) - (digits - 1);
  const long double rounded = std::scalbn(round_whole(std::scalbn(x, -step), mode), step);
  if (rounded == 0 || std::ilogb(rounded) <= top) return rounded;
  const bool away = mode == kNearest || mode == (x > 0 ? kUp : kDown);
  const long double largest = std::scalbn(2 - std::scalbn(1.0L, 1 - digits), top);
  return std::copysign(away ? HUGE_VALL : largest, x);
}

f64 upper_half(f64 x) {
  if (std::fpclassify(x) == FP_SUBNORMAL) return std::copysign(0.0, x);
  return __builtin_bit_cast(f64, __builtin_bit_cast(u64, x) >> 32 << 32);
}

}  // namespace

u32 permute(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u8 byte = (u64(high) << 32 | low) >> 8 * (selectors & 7);
    result |= u32(selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

u64 extract_field(u64 from, u32 start, u32 length, u32 width, bool is_signed) {
  start &= 0xff, length &= 0xff;
  if (length == 0) return 0;
  const u64 sign = is_signed && from >> std::min(start + length - 1, width - 1) & 1 ? ~0ul : 0;
  if (start >= width) return sign;
  const u64 mask = ~0ul >> (64 - std::min(length, width - start));
  return (from >> start & mask) | (sign & ~mask);
}

u64 insert_field(u64 field, u64 into, u32 start, u32 length) {
  start &= 0xff, length &= 0xff;
  if (length == 0 || start >= 64) return into;
  const u64 mask = ~0ul >> (64 - std::min(length, 64u)) << start;
  return (into & ~mask) | (field << start & mask);
}

u64 reverse_bits(u64 bits) {
  u64 result = 0;
  for (int i = 0; i < 64; ++i) result = result << 1 | (bits >> i & 1);
  return result;
}

template <class F>
F canonical(F x) {
  return sizeof x == 4 && x != x ? kNan : x;
}

template <class F>
F add(F a, F b) {
  return canonical(a + b);
}

template <class F>
F subtract(F a, F b) {
  return canonical(a - b);
}

template <class F>
F multiply(F a, F b) {
  return canonical(a * b);
}

template <class F>
F divide(F a, F b) {
  return canonical(a / b);
}

template <class F>
F fused(F a, F b, F c) {
  return canonical(std::fma(a, b, c));
}

template <class F>
F root(F x) {
  return canonical(std::sqrt(x));
}

template <class F>
F reciprocal(F x) {
  return canonical(1 / x);
}

template <class F>
F magnitude(F x) {
  return std::fabs(x);
}

// A NaN gives way to a number, and -0 is less than +0.
template <class F>
F least(F a, F b) {
  return canonical(b != b || a < b || (a == b && std::signbit(a)) ? a : b);
}

template <class F>
F greatest(F a, F b) {
  return canonical(b != b || a > b || (a == b && !std::signbit(a)) ? a : b);
}

#define INSTANTIATE(F)       \
  template F canonical(F);   \
  template F add(F, F);      \
  template F subtract(F, F); \
  template F multiply(F, F); \
  template F divide(F, F);   \
  template F fused(F, F, F); \
  template F root(F);        \
  template F reciprocal(F);  \
  template F magnitude(F);   \
  template F least(F, F);    \
  template F greatest(F, F);
INSTANTIATE(f32)
INSTANTIATE(f64)

f32 least_or_nan(f32 a, f32 b) { return std::isunordered(a, b) ? kNan : least(a, b); }
f32 greatest_or_nan(f32 a, f32 b) { return std::isunordered(a, b) ? kNan : greatest(a, b); }
f32 reciprocal_root(f32 x) { return canonical(f32(1 / std::sqrt(static_cast<long double>(x)))); }
f32 power_of_two(f32 x) { return canonical(f32(std::exp2(f64(x)))); }
f32 logarithm(f32 x) { return canonical(f32(std::log2(f64(x)))); }
f64 coarse_reciprocal(f64 x) { return upper_half(1 / upper_half(x)); }
f64 coarse_reciprocal_root(f64 x) { return upper_half(1 / std::sqrt(upper_half(x))); }
f32 flush(f32 x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }
f32 saturate(f32 x) { return x > 0 ? std::min(x, 1.0f) : 0.0f; }

template <Rounding kMode>
f32 fused_toward(f32 a, f32 b, f32 c) {
  volatile f32 x = a;  // which keeps the arithmetic between the two changes of mode
  std::fesetround(kMode == kTowardZero ? FE_TOWARDZERO : kMode == kDown ? FE_DOWNWARD : FE_UPWARD);
  x = std::fma(f32(x), b, c);
  std::fesetround(FE_TONEAREST);
  return canonical(f32(x));
}
template f32 fused_toward<kTowardZero>(f32, f32, f32);
template f32 fused_toward<kDown>(f32, f32, f32);
template f32 fused_toward<kUp>(f32, f32, f32);

long double clamp(long double x, long double low, long double high) {
  return std::clamp(x, low, high);
}

long double round_whole(long double x, Rounding mode) {
  if (mode == kNearest) return std::rint(x);
  return mode == kTowardZero ? std::trunc(x) : mode == kDown ? std::floor(x) : std::ceil(x);
}

f32 round_to_f32(long double x, Rounding mode) { return round_to(x, mode, 24, 127); }
f64 round_to_f64(long double x, Rounding mode) { return round_to(x, mode, 53, 1023); }

u16 to_f16(long double x, Rounding mode) {
  return x != x ? 0x7fff : __builtin_bit_cast(u16, _Float16(f32(round_to(x, mode, 11, 15))));
}

u16 to_bf16(long double x, Rounding mode) {
  return x != x ? 0x7fff : __builtin_bit_cast(u32, f32(round_to(x, mode, 8, 127))) >> 16;
}

f32 from_f16(u16 bits) { return canonical(f32(__builtin_bit_cast(_Float16, bits))); }
f32 from_bf16(u16 bits) { return __builtin_bit_cast(f32, u32(bits) << 16); }

}  // namespace ptx
