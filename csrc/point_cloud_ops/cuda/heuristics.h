// Selects the CUDA kernels of the Chamfer distance, and plans brute force: pure functions of sizes.
// The trees' costs are fitted to an H200's times, for an estimated speed of brute force.
#pragma once

#include <array>
#include <bit>

#include "common/tuning.h"
#include "point_cloud_ops/params.h"

namespace triops::point_cloud {

constexpr int kBlockThreads = 256;
constexpr int kPointsPerThread = 4;  // In brute force, where they share each load.

enum class Kernel { kBruteForce, kBoxTree, kSortedGradient };

constexpr const char* get_name(Kernel kernel) {
  constexpr std::array kNames{"brute_force", "box_tree", "sorted_gradient"};
  return kNames[static_cast<int>(kernel)];
}

// The trees' costs are in the pairs of points that brute force compares in the same time.
inline bool use_brute_force(const ChamferParams& params) {
  constexpr double kCostOfLaunches = 2e8;
  constexpr double kCostPerPoint = 500;
  // A warp of the smaller cloud visits about `longest / shortest` leaves, one after the other.
  constexpr double kCostPerSerialLeaf = 1e6;
  const auto batch_size = static_cast<double>(params.batch_size);
  const double longest = max(params.sides[0].point_count, params.sides[1].point_count);
  const double shortest = min(params.sides[0].point_count, params.sides[1].point_count);
  const double tree_cost = kCostOfLaunches + kCostPerPoint * batch_size * (longest + shortest) +
                           kCostPerSerialLeaf * longest / max(shortest, 1.0);
  return get_override_or(TuningParam::chamfer_brute_force,
                         batch_size * longest * shortest <= tree_cost);
}

inline Kernel select_forward_kernel(const ChamferParams& params) {
  return use_brute_force(params) ? Kernel::kBruteForce : Kernel::kBoxTree;
}

inline Kernel select_backward_kernel(const ChamferParams& params) {
  return use_brute_force(params) ? Kernel::kBruteForce : Kernel::kSortedGradient;
}

// The scan for a group of points is divided among `slice_count` blocks, and among 2^log2_splits
// threads of each.
struct BruteForcePlan {
  int log2_splits;
  int slice_count;
};

inline BruteForcePlan plan_brute_force(int64_t group_count, int scan_length,
                                       const DeviceLimits& limits) {
  constexpr int64_t kThreadsPerSm = 768;
  constexpr int kMinSteps = 8;
  constexpr int kMaxSteps = 256;
  // With more loads, a block must have several groups, which share them.
  constexpr int64_t kMaxUnsharedLoads = 1 << 22;
  const int64_t parts_to_fill =
      kThreadsPerSm * limits.multiprocessors / max<int64_t>(group_count, 1);
  const int64_t part_count = clamp<int64_t>(max<int64_t>(parts_to_fill, scan_length / kMaxSteps), 1,
                                            max(scan_length / kMinSteps, 1));
  const bool shares_loads = group_count > kMaxUnsharedLoads / max(scan_length, 1);
  const auto split_count = min<uint64_t>(std::bit_ceil(static_cast<uint64_t>(part_count)),
                                         shares_loads ? kWarpSize : kBlockThreads);
  return {.log2_splits = std::countr_zero(split_count),
          .slice_count = static_cast<int>(max<uint64_t>(part_count / split_count, 1))};
}

}  // namespace triops::point_cloud
