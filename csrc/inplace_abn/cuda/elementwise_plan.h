// The launch plan of abn_elementwise_kernel. The tensor is a flat array of vectors, which need not
// be aligned with its planes or rows.
#pragma once

#include <numeric>

#include "common/tuning.h"
#include "inplace_abn/params.h"

namespace triops::abn {

constexpr int kElementwiseThreads = 256;
constexpr int kMaxElementwiseSteps = 4;  // A thread loads all of its vectors before it uses one.

struct ElementwisePlan {
  // If true, a thread steps by whole periods, so its elements keep their channels. Otherwise a
  // block takes consecutive vectors, each of which spans at most two planes.
  bool is_nhwc;
  bool streams;    // For NCHW: whether to use streaming stores.
  int64_t period;  // Vectors after which the channels repeat.
  int width;       // Consecutive vectors in one step of a block.
  int chunks;      // Of that width, in a period.
  int64_t stride;  // Vectors from one step to the next.
  int steps;
  int rounds;  // For NHWC: how often a block loads `steps` vectors for the same coefficients.
  int planes;  // The maximum number that a block touches in one period.
  int blocks;
};

// The occupancy that the registers allow.
constexpr int get_elementwise_blocks_per_sm(int element, Pass pass, bool is_nhwc) {
  if (pass != Pass::kForward) return 2;
  return is_nhwc && element != 4 ? 3 : 4;
}

inline ElementwisePlan plan_elementwise_kernel(const Shape& shape, Dtype dtype, Pass pass,
                                               const DeviceLimits& limits) {
  constexpr int kMaxWidth = 2 * kWarpSize;
  constexpr int kMaxRounds = 16;
  constexpr int64_t kMinStreamingBytes = 1 << 27;
  const int vector = kVectorBytes / get_element_size(dtype);
  const int64_t vectors = ceil_div(shape.elements(), vector);

  ElementwisePlan plan{};
  plan.is_nhwc =
      shape.inner < vector || get_override_or(TuningParam::abn_nhwc, shape.inner < 4 * vector);
  plan.streams = vectors * kVectorBytes > kMinStreamingBytes;
  plan.width = kElementwiseThreads;
  plan.stride = kElementwiseThreads;
  plan.chunks = 1;
  if (plan.is_nhwc) {
    plan.period = shape.row() / std::gcd<int64_t>(shape.row(), vector);
    const int64_t even_width = ceil_div(plan.period, ceil_div(plan.period, kWarpSize));
    plan.width = static_cast<int>(plan.period <= kMaxWidth ? plan.period : round_up(even_width, 2));
    plan.chunks = checked_int32_cast(ceil_div(clamp<int64_t>(vectors, 1, plan.period), plan.width));
    plan.stride = kElementwiseThreads / plan.width * plan.period;
  }
  const int64_t all_steps = ceil_div(vectors, plan.stride);
  const int64_t each = all_steps * plan.chunks / (2 * int64_t{limits.multiprocessors});
  plan.steps = static_cast<int>(clamp<int64_t>(each, 1, kMaxElementwiseSteps));
  plan.rounds = 1;
  if (plan.is_nhwc && plan.steps == kMaxElementwiseSteps) {
    // The fewest whole waves of blocks that have at most kMaxRounds each.
    const int64_t resident = int64_t{limits.multiprocessors} *
                             get_elementwise_blocks_per_sm(get_element_size(dtype), pass, true);
    const int64_t all_rounds = max<int64_t>(ceil_div(all_steps, plan.steps), 1);
    const int64_t wave_count = ceil_div(all_rounds * plan.chunks, resident * kMaxRounds);
    const int64_t blocks_per_chunk = max<int64_t>(wave_count * resident / plan.chunks, 1);
    plan.rounds = static_cast<int>(ceil_div(all_rounds, blocks_per_chunk));
  }
  plan.blocks = checked_int32_cast(ceil_div(all_steps, plan.steps * plan.rounds) * plan.chunks);
  const int64_t span = int64_t{plan.width} * vector * (plan.is_nhwc ? 1 : plan.steps);
  plan.planes = static_cast<int>(ceil_div(span - 1, shape.inner) + 1);
  return plan;
}

}  // namespace triops::abn
