// Variables and buffers, and the checks of every access: alignment, bounds, and shared races.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "threads.h"

namespace ptx {
namespace {

// Each variable lies near the middle of its own slot of addresses, far from every other.
constexpr u32 kSlot = 1 << 20, kSlots = 1 << 12;
constexpr const char* kSpaceNames[] = {"generic", "global", "shared", "local", "const", "param"};

// The last accesses of a byte of shared memory.
struct History {
  u64 written_at, read_at;
  u32 writer, reader_warp;
  u32 reader_lanes;
  bool read_by_warps;  // by more than one
};

struct Slot {
  const Variable* variable;
  History* history;
};
Slot slots[kSlots];
u32 slots_used = 1;

struct Buffer {
  u64 begin, end;
};
std::vector<Buffer> buffers;

bool is_per_thread(Space space) { return space == kLocal || space == kArgument; }

struct Access {
  Space space;
  u64 address;
  u32 size;
  bool writes;
  int line;

  [[noreturn]] void fail(const char* what, const Variable* variable = nullptr) const {
    static char text[1024];
    const int length = snprintf(text, sizeof text, "%s: a %s %s of %u bytes at ", what,
                                kSpaceNames[space], writes ? "store" : "load", size);
    if (variable) {
      snprintf(text + length, sizeof text - length, "byte %d of %s, which has %u",
               int(address - variable->address), variable->name, variable->size);
    } else {
      snprintf(text + length, sizeof text - length, "%#lx", address);
    }
    trap(text, line);
  }
};

// The lanes among `history`'s readers whose reads are not ordered before this moment.
u32 unordered_readers(const History& history) {
  u32 unordered = 0;
  for (u32 lanes = history.reader_lanes; lanes; lanes &= lanes - 1) {
    const u32 lane = __builtin_ctz(lanes);
    if (!is_ordered(history.reader_warp * kWarp + lane, history.read_at)) unordered |= 1u << lane;
  }
  return unordered;
}

// Records the access, and returns whether it races with an earlier one.
bool races(History& history, u32 thread, bool writes) {
  if (history.written_at >= timeline.barrier && !is_ordered(history.writer, history.written_at)) {
    return true;
  }
  const bool was_read = history.read_at >= timeline.barrier;
  if (writes) {
    history.writer = thread, history.written_at = timeline.now;
    return was_read && (history.read_by_warps || unordered_readers(history));
  }
  if (!was_read) {
    history.reader_warp = thread / kWarp, history.reader_lanes = 0, history.read_by_warps = false;
  } else if (history.reader_warp != thread / kWarp) {
    history.read_by_warps = true;
  } else if (history.read_at != timeline.now) {
    history.reader_lanes = unordered_readers(history);  // this read stands for the others
  }
  history.reader_lanes |= 1u << thread % kWarp, history.read_at = timeline.now;
  return false;
}

char* in_buffer(const Access& access) {
  for (Buffer& buffer : buffers) {
    if (access.address < buffer.begin || access.address + access.size > buffer.end) continue;
    if (&buffer != buffers.data()) std::swap(buffer, (&buffer)[-1]);  // sooner, the next time
    return reinterpret_cast<char*>(access.address);
  }
  access.fail("out of bounds");
}

char* in_variable(const Access& access, u64 address) {
  if (address / kSlot >= kSlots || !slots[address / kSlot].variable) access.fail("out of bounds");
  const auto [variable, history] = slots[address / kSlot];
  const Space space = variable->space;
  if (access.space != kGeneric && access.space != space &&
      !(space == kArgument && (access.space == kLocal || access.space == kParam))) {
    access.fail("wrong space", variable);
  }
  const u64 offset = address - variable->address % kWindow;
  if (offset > variable->size || offset + access.size > variable->size) {
    access.fail("out of bounds", variable);
  }
  if (access.writes && (space == kConst || space == kParam)) access.fail("read-only", variable);
  const u32 thread = thread_number();
  for (u32 i = 0; history && i < access.size; ++i) {
    if (races(history[offset + i], thread, access.writes)) access.fail("race", variable);
  }
  return variable->bytes() + offset;
}

}  // namespace

Variable::Variable(const char* name, Space space, u32 size, u32 alignment, const void* values,
                   u32 values_size)
    : name(name), space(space), size(size), alignment(alignment) {
  if (slots_used == kSlots || size > kSlot / 4) {
    fprintf(stderr, "no room for the variable %s\n", name);
    abort();
  }
  // It is aligned as declared, and no better.
  address = (space == kGlobal ? kWindow : 0) + u64(slots_used) * kSlot + kSlot / 2 + alignment;
  storage = static_cast<char*>(calloc(is_per_thread(space) ? kMaxThreads : 1, size));
  if (values) memcpy(storage, values, values_size);
  slots[slots_used++] = {this, space == kShared ? new History[size]() : nullptr};
}

char* Variable::bytes() const {
  return storage + (is_per_thread(space) ? thread_number() * size : 0);
}

// The poison is a NaN in every floating-point type.
void Variable::fill(const void* from) {
  from ? memcpy(bytes(), from, size) : memset(bytes(), 0xff, size);
}

char* access(Space space, u64 address, u32 size, bool writes, int line) {
  const Access access{space, address, size, writes, line};
  if (address & (size - 1)) access.fail("misaligned");
  if (space != kGeneric && space != kGlobal) return in_variable(access, address);
  return address < kWindow ? in_buffer(access) : in_variable(access, address - kWindow);
}

}  // namespace ptx

// Kernels may touch only the host memory that they are given here.
PTX_EXPORT void ptx_add_buffer(const void* begin, size_t size) {
  ptx::buffers.push_back({ptx::u64(begin), ptx::u64(begin) + size});
}

PTX_EXPORT void ptx_clear_buffers() { ptx::buffers.clear(); }
