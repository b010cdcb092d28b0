// What translated PTX calls. It includes nothing, and defines little, so that it compiles quickly.
// Each `line` is the instruction's in the PTX file.
#pragma once

#pragma GCC visibility push(hidden)
namespace ptx {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long;
using u128 = unsigned __int128;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long;
using s128 = __int128;
using f32 = float;
using f64 = double;

// memory.cpp

// kArgument is a device function's parameter, which PTX reaches both as .param and as .local.
enum Space { kGeneric, kGlobal, kShared, kLocal, kConst, kParam, kArgument };

// Global memory has the host's addresses. A variable's generic address lies above this, where the
// host has none.
constexpr u64 kWindow = 1ul << 60;

struct Variable {
  Variable(const char* name, Space space, u32 size, u32 alignment, const void* values = nullptr,
           u32 values_size = 0);
  char* bytes() const;          // the running thread's, if each has its own
  void fill(const void* from);  // with poison, if null

  const char* name;
  Space space;
  u32 size, alignment;
  u64 address;  // in its space
  char* storage;
};

char* access(Space space, u64 address, u32 size, bool writes, int line);

// runtime.cpp

struct Kernel {
  // Both lists end with null.
  Kernel(const char* name, void (*body)(), u32 max_threads, Variable** parameters,
         Variable** shared);

  const char* name;
  void (*body)();
  u32 max_threads;
  Variable **parameters, **shared;
  u64 launches = 0;
};

// threads.cpp

struct Triple {
  u32 x, y, z;
};
struct Position {
  Triple tid, ntid, ctaid, nctaid;
  u32 laneid;
};
extern Position position;

enum Meeting { kBarrier, kSyncWarp, kBallot, kShuffleIdx, kShuffleBfly, kShuffleUp, kShuffleDown };
struct Shuffled {
  u32 value, in_range;
};

u32 sync_block(bool choice, int line);  // returns how many threads chose true
void sync_warp(u32 mask, int line);
u32 ballot(bool choice, u32 mask, int line);
Shuffled shuffle(Meeting mode, u32 value, u32 lane, u32 segments, u32 mask, int line);
[[noreturn]] void exit_thread();
[[noreturn]] void trap(const char* what, int line);

// arithmetic.cpp

u32 permute(u32 low, u32 high, u32 selectors);
u32 look_up(u32 a, u32 b, u32 c, u32 table);
u64 extract_field(u64 from, u32 start, u32 length, u32 width, bool is_signed);
u64 insert_field(u64 field, u64 into, u32 start, u32 length);
u64 reverse_bits(u64 bits);

// These are for f32 and f64. Every NaN of type f32 that a GPU computes is 0x7fffffff.
template <class F>
F canonical(F x);
template <class F>
F add(F a, F b);
template <class F>
F subtract(F a, F b);
template <class F>
F multiply(F a, F b);
template <class F>
F divide(F a, F b);
template <class F>
F fused(F a, F b, F c);
template <class F>
F root(F x);
template <class F>
F reciprocal(F x);
template <class F>
F magnitude(F x);
template <class F>
F least(F a, F b);
template <class F>
F greatest(F a, F b);

f32 least_or_nan(f32 a, f32 b);
f32 greatest_or_nan(f32 a, f32 b);
f32 reciprocal_root(f32 x);
f32 power_of_two(f32 x);
f32 logarithm(f32 x);  // to the base 2
// These two read the upper 32 bits of their operand, and give the upper 32 bits of the result.
f64 coarse_reciprocal(f64 x);
f64 coarse_reciprocal_root(f64 x);
f32 flush(f32 x);
f32 saturate(f32 x);

enum Rounding { kNearest, kTowardZero, kDown, kUp };
template <Rounding kMode>
f32 fused_toward(f32 a, f32 b, f32 c);
template <Rounding kMode>
f32 add_toward(f32 a, f32 b) {
  return fused_toward<kMode>(a, 1, b);
}
template <Rounding kMode>
f32 multiply_toward(f32 a, f32 b) {
  return fused_toward<kMode>(a, b, kMode == kDown ? 0.0f : -0.0f);  // which keeps a zero's sign
}
long double clamp(long double x, long double low, long double high);
long double round_whole(long double x, Rounding mode);
f32 round_to_f32(long double x, Rounding mode);
f64 round_to_f64(long double x, Rounding mode);
u16 to_f16(long double x, Rounding mode);
u16 to_bf16(long double x, Rounding mode);
f32 from_f16(u16 bits);
f32 from_bf16(u16 bits);

}  // namespace ptx
#pragma GCC visibility pop
