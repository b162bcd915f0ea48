// For each point of one side, reduces a scan of the other side in a fixed order.
//
// Grid: `slice_count` blocks for each kBlockThreads >> log2_splits groups of points.
// Block: a thread scans for a group of kPointsPerThread points of one cloud. Adjacent threads have
//   adjacent groups, and so load the same values.
// Shared memory: a partial result for each point of each thread.
// Synchronization: log2_splits + 1 block barriers.
// Preconditions: with several slices, `slices` has (batch_size, point_count, slice_count) elements.
#pragma once

#include "common/fast_divmod.h"
#include "point_cloud_ops/cuda/device.cuh"

namespace triops::point_cloud {

// The points index, index + 1, ... of a cloud. The last group's may go past the cloud's end.
struct PointGroup {
  int64_t cloud;
  int index;
};

template <typename Scan, typename Partial = typename Scan::Partial>
concept CloudScan = requires(const Scan scan, PointGroup group, Partial* partials) {
  // Updates the group's partial results with the scanned entries first, first + step, ...
  scan.accumulate(group, /*first=*/0, /*step=*/1, partials);
  { Scan::merge(*partials, Partial{}) } -> std::same_as<Partial>;
  scan.store(group.cloud, group.index, *partials);
};

struct BruteForceShape {
  int point_count;
  FastDivmod groups_per_cloud;
  int group_count;
};

template <CloudScan Scan>
__global__ void __launch_bounds__(kBlockThreads)
    brute_force_kernel(BruteForceShape shape, BruteForcePlan plan,
                       const TRIOPS_GRID_CONSTANT Scan scan, typename Scan::Partial* slices) {
  using Partial = typename Scan::Partial;
  const int groups_per_block = kBlockThreads >> plan.log2_splits;
  const int slice = static_cast<int>(blockIdx.x % plan.slice_count);
  const int first_group = static_cast<int>(blockIdx.x / plan.slice_count) * groups_per_block;
  const auto get_group = [&](int offset) {
    return PointGroup{shape.groups_per_cloud.quotient(first_group + offset),
                      shape.groups_per_cloud.remainder(first_group + offset) * kPointsPerThread};
  };
  const int valid_groups = min(shape.group_count - first_group, groups_per_block);

  Partial own[kPointsPerThread] = {};
  if (const int offset = thread_index() % groups_per_block; offset < valid_groups) {
    const int first = (slice << plan.log2_splits) + thread_index() / groups_per_block;
    scan.accumulate(get_group(offset), first, plan.slice_count << plan.log2_splits, own);
  }
  Partial* partials = get_dynamic_smem<Partial>();
#pragma unroll
  for (int i = 0; i < kPointsPerThread; ++i)
    partials[thread_index() * kPointsPerThread + i] = own[i];
  __syncthreads();
  for (int half = kBlockThreads / 2; half >= groups_per_block; half /= 2) {
    for (int i = thread_index(); i < half * kPointsPerThread; i += kBlockThreads)
      partials[i] = Scan::merge(partials[i], partials[i + half * kPointsPerThread]);
    __syncthreads();
  }
  for (int i = thread_index(); i < valid_groups * kPointsPerThread; i += kBlockThreads) {
    const PointGroup group = get_group(i / kPointsPerThread);
    const int index = group.index + i % kPointsPerThread;
    if (index >= shape.point_count) continue;
    if (plan.slice_count == 1) {
      scan.store(group.cloud, index, partials[i]);
    } else {
      slices[(group.cloud * shape.point_count + index) * plan.slice_count + slice] = partials[i];
    }
  }
}

// The scan of the slices' results.
template <CloudScan Scan>
struct MergeSlices : Scan {
  using Partial = typename Scan::Partial;
  const Partial* slices;
  int point_count;
  int slice_count;

  TRIOPS_DEVICE void accumulate(PointGroup group, int first, int step, Partial* partials) const {
    for (int slice = first; slice < slice_count; slice += step) {
#pragma unroll
      for (int i = 0; i < kPointsPerThread; ++i) {
        const int64_t point = group.cloud * point_count + min(group.index + i, point_count - 1);
        partials[i] = Scan::merge(partials[i], slices[point * slice_count + slice]);
      }
    }
  }
};

template <CloudScan Scan>
void launch_brute_force(int64_t batch_size, int point_count, int scan_length, const Scan& scan,
                        Context& context) {
  using Partial = typename Scan::Partial;
  if (batch_size == 0 || point_count == 0) return;
  const int groups_per_cloud = ceil_div(point_count, kPointsPerThread);
  const BruteForceShape shape{.point_count = point_count,
                              .groups_per_cloud = FastDivmod(groups_per_cloud),
                              .group_count = checked_int32_cast(batch_size * groups_per_cloud)};
  const BruteForcePlan plan =
      plan_brute_force(shape.group_count, scan_length, get_device_limits(context));
  Partial* slices = plan.slice_count > 1
                        ? context.allocate<Partial>(batch_size * point_count * plan.slice_count)
                        : nullptr;
  const auto run = [&]<typename Body>(const Body& body, const BruteForcePlan& body_plan) {
    const int groups_per_block = kBlockThreads >> body_plan.log2_splits;
    const LaunchShape grid{
        .blocks = ceil_div<int64_t>(shape.group_count, groups_per_block) * body_plan.slice_count,
        .threads = kBlockThreads,
        .shared_bytes = kBlockThreads * kPointsPerThread * static_cast<int>(sizeof(Partial))};
    launch<brute_force_kernel<Body>>(context, grid, shape, body_plan, body, slices);
  };
  run(scan, plan);
  if (plan.slice_count == 1) return;
  constexpr int kLog2WarpSize = 5;
  run(MergeSlices<Scan>{scan, slices, point_count, plan.slice_count}, {kLog2WarpSize, 1});
}

}  // namespace triops::point_cloud
