// Runs a grid. Blocks run one after another, and each thread runs until it must wait for others.
#include "threads.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <vector>

#include "fibre.h"

namespace ptx {

Position position;
Timeline timeline;

namespace {

constexpr u32 kPoison = 0xffffffff;

enum class State { kReady, kWaiting, kExited };

struct Thread {
  State state;
  void **stack, *context;  // it has a stack from its first turn until it exits

  // What it waits for, and what it brings.
  Meeting meeting;
  int line;
  u32 mask, offer;

  // What the last meeting in its warp gave.
  u32 partners;
  std::array<u32, kWarp> offers;

  std::array<u64, kWarp> met;  // when it last heard of each lane through __syncwarp
};

Thread threads[kMaxThreads];
u32 thread_count, running, barrier_votes;
std::vector<void**> spare_stacks;
void* scheduler;
const Kernel* kernel;
std::string fault;
std::minstd_rand chance;

u64 volume(Triple size) { return u64(size.x) * size.y * size.z; }

template <class Number>
Triple coordinates(Number number, Triple size) {
  return {u32(number % size.x), u32(number / size.x % size.y), u32(number / size.x / size.y)};
}

void record_fault(const std::string& what, u32 thread, int line) {
  const Triple block = position.ctaid;
  fault = what + ", in thread " + std::to_string(thread) + " of block (" + std::to_string(block.x) +
          ", " + std::to_string(block.y) + ", " + std::to_string(block.z) + "), at PTX line " +
          std::to_string(line);
}

// A GPU promises no order, so this goes forwards, backwards or at random.
template <class Number>
void vary(std::vector<Number>& order) {
  std::iota(order.begin(), order.end(), 0);
  const u32 choice = chance() % 3;
  if (choice == 1) std::reverse(order.begin(), order.end());
  if (choice == 2) std::shuffle(order.begin(), order.end(), chance);
}

void start_thread() {
  kernel->body();
  exit_thread();
}

void retire(Thread& thread) {
  if (thread.stack) spare_stacks.push_back(thread.stack);
  thread.stack = nullptr;
}

void take_turn(u32 number) {
  Thread& thread = threads[running = number];
  position.tid = coordinates(number, position.ntid);
  position.laneid = number % kWarp;
  if (!thread.stack) {
    if (spare_stacks.empty()) spare_stacks.push_back(new_stack());
    thread.stack = spare_stacks.back();
    spare_stacks.pop_back();
    thread.context = new_context(thread.stack, start_thread);
  }
  switch_context(&scheduler, thread.context);
  if (thread.state == State::kExited) retire(thread);
}

const Thread& wait_for(Meeting meeting, u32 mask, u32 offer, int line) {
  if (!(mask >> position.laneid & 1)) trap("a warp's mask leaves out the lane that uses it", line);
  Thread& thread = threads[running];
  thread.state = State::kWaiting;
  thread.meeting = meeting, thread.mask = mask, thread.offer = offer, thread.line = line;
  switch_context(&thread.context, scheduler);
  return thread;
}

// Lets the thread and its partners in the warp go on, if all that are alive have come.
bool release_warp(u32 number) {
  const Thread& thread = threads[number];
  const u32 first = number / kWarp * kWarp, lanes = std::min(kWarp, thread_count - first);
  u32 partners = 0;
  std::array<u32, kWarp> offers{};
  for (u32 lane = 0; lane < lanes; ++lane) {
    const Thread& other = threads[first + lane];
    if (!(thread.mask >> lane & 1) || other.state == State::kExited) continue;
    if (other.state != State::kWaiting || other.meeting != thread.meeting ||
        other.mask != thread.mask) {
      return false;
    }
    partners |= 1u << lane, offers[lane] = other.offer;
  }

  const bool orders_memory = thread.meeting == kSyncWarp;  // shuffles and votes do not
  std::array<u64, kWarp> met{};
  timeline.now += orders_memory;
  for (u32 lane = 0; orders_memory && lane < lanes; ++lane) {
    if (!(partners >> lane & 1)) continue;
    for (u32 i = 0; i < kWarp; ++i) met[i] = std::max(met[i], threads[first + lane].met[i]);
    met[lane] = timeline.now;
  }
  for (u32 lane = 0; lane < lanes; ++lane) {
    if (!(partners >> lane & 1)) continue;
    Thread& other = threads[first + lane];
    other.state = State::kReady, other.partners = partners, other.offers = offers;
    if (orders_memory) other.met = met;
  }
  return true;
}

// When every thread waits or has exited. Returns whether any can go on.
bool release() {
  bool released = false;
  for (u32 i = 0; i < thread_count; ++i) {
    if (threads[i].state == State::kWaiting && threads[i].meeting != kBarrier) {
      released |= release_warp(i);
    }
  }
  if (released) return true;

  const Thread* first = nullptr;
  barrier_votes = 0;
  for (u32 i = 0; i < thread_count; ++i) {
    Thread& thread = threads[i];
    if (thread.state == State::kExited) continue;
    if (!first) first = &thread;
    if (thread.meeting != kBarrier) {
      record_fault("deadlock: part of a warp waits for lanes that never come", i, thread.line);
      return false;
    }
    if (thread.line != first->line) {
      record_fault("divergent barrier: others wait at line " + std::to_string(first->line), i,
                   thread.line);
      return false;
    }
    thread.state = State::kReady, barrier_votes += thread.offer;
  }
  timeline.barrier = ++timeline.now;
  return first != nullptr;
}

void run_block(std::vector<u32>& order) {
  for (Variable** shared = kernel->shared; *shared; ++shared) (*shared)->fill(nullptr);
  for (u32 i = 0; i < thread_count; ++i) threads[i].state = State::kReady;
  timeline.barrier = ++timeline.now;
  do {
    vary(order);
    for (const u32 number : order) {
      if (threads[number].state == State::kReady) take_turn(number);
      if (!fault.empty()) return;
    }
  } while (release());
}

}  // namespace

std::string run_grid(const Kernel& launched, Triple grid, Triple block) {
  kernel = &launched, thread_count = volume(block);
  position.nctaid = grid, position.ntid = block;
  fault.clear();
  std::vector<u64> blocks(volume(grid));
  std::vector<u32> order(thread_count);
  vary(blocks);
  for (const u64 number : blocks) {
    position.ctaid = coordinates(number, grid);
    run_block(order);
    if (!fault.empty()) break;
  }
  for (Thread& thread : threads) retire(thread);
  return fault;
}

u32 thread_number() { return running; }

bool is_ordered(u32 thread, u64 time) {
  if (thread / kWarp != running / kWarp) return false;
  return thread == running || threads[running].met[thread % kWarp] > time;
}

u32 sync_block(bool choice, int line) {
  wait_for(kBarrier, ~0u, choice, line);
  return barrier_votes;
}

void sync_warp(u32 mask, int line) { wait_for(kSyncWarp, mask, 0, line); }

u32 ballot(bool choice, u32 mask, int line) {
  const Thread& thread = wait_for(kBallot, mask, u32(choice) << position.laneid, line);
  return std::accumulate(thread.offers.begin(), thread.offers.end(), 0u);
}

Shuffled shuffle(Meeting mode, u32 value, u32 lane, u32 segments, u32 mask, int line) {
  const Thread& thread = wait_for(mode, mask, value, line);
  const int own = position.laneid, step = lane % kWarp, fixed = segments >> 8 & 31;
  const int first = own & fixed, limit = first | (segments & 31 & ~fixed);
  const int source = mode == kShuffleUp     ? own - step
                     : mode == kShuffleDown ? own + step
                     : mode == kShuffleBfly ? own ^ step
                                            : first | (step & ~fixed);
  if (mode == kShuffleUp ? source < limit : source > limit) return {value, false};
  return {thread.partners >> source & 1 ? thread.offers[source] : kPoison, true};
}

void exit_thread() {
  threads[running].state = State::kExited;
  switch_context(&threads[running].context, scheduler);
  abort();
}

void trap(const char* what, int line) {
  record_fault(what, running, line);
  exit_thread();
}

}  // namespace ptx
