// From the members' losses to the directions' slopes. See docs/stream.md for the steps.
//
// Every operation is a single IEEE one in fp64, in a fixed order, so all devices give the same
// bits. It is written once for a Team, which is one thread on the host and one block on a GPU:
//   each(n, body)  calls body(0) ... body(n - 1), and waits for all of them
//   sort(p, n)     sorts n values, where n is a power of two
//   wait()         lets all threads finish reading before any writes again
#pragma once

#include "core/job.h"
#include "core/scalar.h"

namespace zogx {

enum class Nonfinite : int32_t { kRaise, kSkip, kWorst };
enum class Shaping : int32_t { kNone, kRank, kStd };
constexpr int kNonfinites = 3, kShapings = 3;

ZOGX_INLINE int64_t next_power_of_two(int64_t count) {
  int64_t size = 1;
  while (size < count) size *= 2;
  return size;
}

// What the host needs to know of a step.
struct Summary {
  double kept;     // the number of directions left, and 0 if the step must not be taken
  double mean;     // of the finite losses
  double largest;  // of their absolute values
  double ties;     // the share of the members whose loss equals the next one's
};

struct WeighingJob {
  int64_t directions;
  int32_t baseline;  // 1 if member 0 is the unperturbed one
  int32_t sides;     // members for each direction
  bool maximize;
  Nonfinite nonfinite;
  int64_t top;  // 0 keeps all
  Shaping shaping;
  double limit;  // a slope of this size would overflow the update

  Dtype dtype;
  const void* given;  // the members' losses
  double* losses;     // gets a copy of them
  double* slopes;     // each direction's weight in the estimate, times sigma
  Summary* summary;
  double* mean;  // a copy of the summary's
  double* scratch;

  ZOGX_INLINE int64_t members() const { return baseline + sides * directions; }
  ZOGX_INLINE int64_t scratch_size() const { return members() + next_power_of_two(members()); }
};

template <class Team>
class Weighing {
 public:
  ZOGX_INLINE explicit Weighing(const WeighingJob& job)
      : job_(job), members_(job.members()), values_(job.scratch), work_(job.scratch + members_) {}

  ZOGX_INLINE void run() const {
    double* losses = job_.losses;
    with_dtype(job_.dtype, [&](auto type) {
      const auto* given = static_cast<const decltype(type)*>(job_.given);
      Team::each(members_, [=](int64_t i) { losses[i] = widen(given[i]); });
    });
    const double size =
        largest(members_, [=](int64_t i) { return is_finite(losses[i]) ? fabs(losses[i]) : 0.0; });
    const double ties =
        sum(members_, [=](int64_t i) { return double(i && losses[i] == losses[i - 1]); });
    const double finite = sum(members_, [=](int64_t i) { return double(is_finite(losses[i])); });
    const double mean =
        sum(members_, [=](int64_t i) { return (is_finite(losses[i]) ? losses[i] : 0.0) / finite; });
    Team::each(members_, [&](int64_t i) { values_[i] = job_.maximize ? -losses[i] : losses[i]; });
    if (job_.nonfinite == Nonfinite::kWorst && finite < members_) replace_by_worst();
    keep_finite();
    if (job_.top > 0) keep_top();

    const double kept = sum(job_.directions, [&](int64_t k) { return double(keeps(k)); });
    const double members = job_.baseline + job_.sides * kept;
    if (kept > 0 && job_.shaping == Shaping::kRank) rank(members);
    if (kept > 0 && job_.shaping == Shaping::kStd) standardise(members);
    Team::each(job_.directions,
               [&](int64_t k) { job_.slopes[k] = keeps(k) ? slope(k) / kept : 0.0; });

    const double too_large = sum(
        job_.directions, [&](int64_t k) { return double(!(fabs(job_.slopes[k]) < job_.limit)); });
    const bool refused = job_.nonfinite == Nonfinite::kRaise && finite < members_;
    Team::each(1, [&](int64_t) {
      const double pairs = members_ > 1 ? double(members_ - 1) : 1.0;
      *job_.summary = {too_large > 0 || refused ? 0 : kept, mean, size, ties / pairs};
      *job_.mean = mean;
    });
  }

 private:
  static constexpr double kInfinity = double(INFINITY);

  // Until the slopes are known, their memory says which directions are kept.
  ZOGX_INLINE bool keeps(int64_t k) const { return job_.slopes[k] != 0; }
  ZOGX_INLINE bool keeps_member(int64_t i) const {
    return i < job_.baseline || keeps((i - job_.baseline) >> (job_.sides - 1));
  }
  ZOGX_INLINE double first(int64_t k) const { return values_[job_.baseline + k * job_.sides]; }
  ZOGX_INLINE double last(int64_t k) const {
    return values_[job_.baseline + (k + 1) * job_.sides - 1];
  }

  ZOGX_INLINE double slope(int64_t k) const {
    if (job_.sides == 2) return (first(k) - last(k)) * 0.5;
    return job_.baseline ? first(k) - values_[0] : first(k);
  }

  ZOGX_INLINE void replace_by_worst() const {
    const double worst = largest(
        members_, [&](int64_t i) { return is_finite(values_[i]) ? values_[i] : -kInfinity; });
    Team::each(members_, [&](int64_t i) {
      if (!is_finite(values_[i])) values_[i] = worst;
    });
  }

  ZOGX_INLINE void keep_finite() const {
    Team::each(job_.directions, [&](int64_t k) {
      const bool baseline = !job_.baseline || is_finite(values_[0]);
      job_.slopes[k] = baseline && is_finite(first(k)) && is_finite(last(k));
    });
  }

  // Ties go to the lower index, so the indices of those at the threshold are sorted too.
  ZOGX_INLINE void keep_top() const {
    const auto best = [&](int64_t k) {
      return !keeps(k) ? kInfinity : last(k) < first(k) ? last(k) : first(k);
    };
    sort(job_.directions, best);
    const double threshold = work_[job_.top - 1];
    const int64_t better = count_sorted(job_.top, [=](double value) { return value < threshold; });
    Team::wait();
    sort(job_.directions, [&](int64_t k) { return best(k) == threshold ? double(k) : kInfinity; });
    const double last_tie = work_[job_.top - 1 - better];
    Team::each(job_.directions, [&](int64_t k) {
      if (best(k) > threshold || (best(k) == threshold && k > last_tie)) job_.slopes[k] = 0;
    });
  }

  ZOGX_INLINE void rank(double members) const {
    sort(members_, [&](int64_t i) { return keeps_member(i) ? values_[i] : kInfinity; });
    Team::each(members_, [&](int64_t i) {
      const double own = values_[i];
      const int64_t below = count_sorted(members_, [=](double value) { return value < own; });
      const int64_t through = count_sorted(members_, [=](double value) { return value <= own; });
      values_[i] = members > 1 ? double(below + through - 1) / (2 * (members - 1)) - 0.5 : 0.0;
    });
  }

  // Mapped onto [0, 1] first: equal losses then become exact zeros, and no square overflows.
  ZOGX_INLINE void standardise(double members) const {
    const auto change = [&](const auto& formula) {
      Team::each(members_,
                 [&](int64_t i) { values_[i] = keeps_member(i) ? formula(values_[i]) : 0.0; });
    };
    const auto value = [&](int64_t i) { return values_[i]; };
    const double least = -largest(
        members_, [&](int64_t i) { return keeps_member(i) ? values_[i] * -0.5 : -kInfinity; });
    change([=](double x) { return x * 0.5 - least; });
    const double range = largest(members_, value);
    if (!(range > 0)) return change([](double) { return 0.0; });
    change([=](double x) { return x / range; });
    const double mean = sum(members_, value) / members;
    change([=](double x) { return x - mean; });
    const double deviation =
        root(sum(members_, [&](int64_t i) { return values_[i] * values_[i]; }) / members);
    change([=](double x) { return x / deviation; });
  }

  // Puts value(0) ... value(count - 1) into the work array, padded to a power of two.
  template <class Value>
  ZOGX_INLINE int64_t fill(int64_t count, double padding, const Value& value) const {
    const int64_t size = next_power_of_two(count);
    Team::each(size, [&](int64_t i) { work_[i] = i < count ? value(i) : padding; });
    return size;
  }

  // Combines the two halves, element by element, until one value is left.
  template <class Combine>
  ZOGX_INLINE double fold(int64_t size, const Combine& combine) const {
    for (int64_t half = size / 2; half > 0; half /= 2) {
      Team::each(half, [&](int64_t i) { work_[i] = combine(work_[i], work_[i + half]); });
    }
    const double result = work_[0];
    Team::wait();
    return result;
  }

  template <class Value>
  ZOGX_INLINE double sum(int64_t count, const Value& value) const {
    return fold(fill(count, 0.0, value), [](double a, double b) { return a + b; });
  }

  template <class Value>
  ZOGX_INLINE double largest(int64_t count, const Value& value) const {
    return fold(fill(count, -kInfinity, value), [](double a, double b) { return b > a ? b : a; });
  }

  template <class Value>
  ZOGX_INLINE void sort(int64_t count, const Value& value) const {
    Team::sort(work_, fill(count, kInfinity, value));
  }

  // How many of the first `count` sorted values pass a test that the smaller ones pass. There is at
  // least one. No branch depends on the test, since a processor would mispredict half of them.
  template <class Test>
  ZOGX_INLINE int64_t count_sorted(int64_t count, const Test& passes) const {
    int64_t low = 0;
    while (count > 1) {
      const int64_t half = count / 2;
      low += passes(work_[low + half - 1]) * half;
      count -= half;
    }
    return low + passes(work_[low]);
  }

  const WeighingJob& job_;
  int64_t members_;
  double* values_;  // the members' losses, as far as they are shaped
  double* work_;
};

}  // namespace zogx
