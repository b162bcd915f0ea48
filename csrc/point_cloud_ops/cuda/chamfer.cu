// The Chamfer distance on the GPU.
#include "common/kernel_trace.h"
#include "point_cloud_ops/box_tree.h"
#include "point_cloud_ops/cuda/brute_force_kernel.cuh"

namespace triops::point_cloud {
namespace {

template <typename A>
using WarpTree = BoxTree<A, kWarpSize>;

template <typename A>
struct Query {
  Point<A> point;
  Candidate<A> nearest{point.is_valid() ? kInfinity<A> : -1};

  template <typename Shape>
  TRIOPS_DEVICE Candidate<A> compute_distance_to(const Shape& shape) const {
    return compute_distance<true>(shape, point.coordinates[0], point.coordinates[1],
                                  point.coordinates[2]);
  }
};

// A CloudScan for a query's nearest target.
template <typename A>
struct FindNearest {
  using Partial = Candidate<A>;
  CloudView<A> queries;
  CloudView<A> targets;

  TRIOPS_DEVICE void accumulate(PointGroup group, int first, int step, Partial* nearest) const {
    Point<A> points[kPointsPerThread];
#pragma unroll
    for (int i = 0; i < kPointsPerThread; ++i)
      points[i] = queries.load(group.cloud, min(group.index + i, queries.clouds.point_count - 1));
    const int length = targets.get_length(group.cloud);
    const A* xyz = targets.get_coordinates(group.cloud, first);
#pragma unroll 4
    for (int index = first; index < length; index += step, xyz += 3 * int64_t{step}) {
      // No comparison selects NaN, or the distance to a point that is not finite.
      const bool is_padding = targets.skips_zero_sum & has_zero_sum(xyz);
      const Point<A> target{{is_padding ? quiet_nan<A>() : xyz[0], xyz[1], xyz[2]}, index};
#pragma unroll
      for (int i = 0; i < kPointsPerThread; ++i) {
        const Candidate<A> candidate = Query<A>{points[i]}.compute_distance_to(target);
        if (candidate.distance < nearest[i].distance) nearest[i] = candidate;
      }
    }
    // The distances between valid points may all have overflowed.
#pragma unroll
    for (int i = 0; i < kPointsPerThread; ++i) {
      if (!points[i].is_valid()) continue;
      for (int index = first; index < length && nearest[i].index == INT32_MAX; index += step) {
        if (targets.load(group.cloud, index).is_valid()) nearest[i].index = index;
      }
    }
  }

  static TRIOPS_DEVICE Partial merge(const Partial& a, const Partial& b) { return min(a, b); }

  TRIOPS_DEVICE void store(int64_t cloud, int index, const Partial& nearest) const {
    queries.store(cloud, queries.load(cloud, index), nearest);
  }
};

// A CloudScan for a point's gradient, from its own distance and from those whose neighbor it is.
template <typename A>
struct SumGradients {
  struct Partial {
    double sums[3];
  };
  NeighborGradient<A> own;
  NeighborGradient<A> others;

  TRIOPS_DEVICE void accumulate(PointGroup group, int first, int step, Partial* partials) const {
    constexpr int kLoadsInFlight = 8;
    const int count = others.queries.clouds.point_count;
    const int32_t* slots = others.queries.clouds.indexes + group.cloud * count;
    const unsigned group_size = min(own.queries.clouds.point_count - group.index, kPointsPerThread);
    for (; first < count; first += kLoadsInFlight * step) {
      unsigned matches = 0;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const unsigned slot = first + i * step < count ? slots[first + i * step] : kNoIndex;
        matches |= slot - group.index < group_size ? 1U << i : 0U;
      }
      for (; matches != 0; matches &= matches - 1) {
        const int other = first + (__ffs(matches) - 1) * step;
        A values[3];
        others.get_values(group.cloud, other, values);
        const Partial term{{values[0], values[1], values[2]}};
#pragma unroll
        for (int i = 0; i < kPointsPerThread; ++i) {
          if (slots[other] == group.index + i) partials[i] = merge(partials[i], term);
        }
      }
    }
  }

  static TRIOPS_DEVICE Partial merge(const Partial& a, const Partial& b) {
    return {{a.sums[0] + b.sums[0], a.sums[1] + b.sums[1], a.sums[2] + b.sums[2]}};
  }

  TRIOPS_DEVICE void store(int64_t cloud, int index, const Partial& partial) const {
    own(cloud, index);
    A* grad = own.get_query_gradient(cloud, index);
    for (int axis = 0; axis < 3; ++axis) grad[axis] += static_cast<A>(partial.sums[axis]);
  }
};

template <typename A>
struct WarpPacket {
  Query<A> query;
  Point<A>* shared_leaf;

  TRIOPS_DEVICE bool may_improve(const Box<A>& box) const {
    return __any_sync(kFullWarp, query.compute_distance_to(box) < query.nearest);
  }

  TRIOPS_DEVICE void compare(const Point<A>& target) {
    query.nearest = min(query.nearest, query.compute_distance_to(target));
  }

  TRIOPS_DEVICE void visit(const Point<A>* leaf) {
    __syncwarp();
    shared_leaf[lane_index()] = leaf[lane_index()];
    __syncwarp();
#pragma unroll 8
    for (int i = 0; i < kWarpSize; ++i) compare(shared_leaf[i]);
  }
};

// Finds the nearest neighbors in both directions.
//
// Grid: a warp for each leaf of `first`, and then one for each leaf of `second`.
// Block: a lane has one point of its warp's leaf. The warp descends the other tree as a whole.
// Shared memory: static; for each warp, the leaf that it is visiting.
// Synchronization: within warps only.
// Preconditions: both trees are from BoxTree::build().
template <typename A>
__global__ void __launch_bounds__(kBlockThreads)
    chamfer_forward_kernel(int64_t batch_size, WarpTree<A> first, WarpTree<A> second) {
  __shared__ Point<A> shared_leaves[kBlockThreads];
  int64_t task = get_grid_thread_index() / kWarpSize;
  const bool is_first = task < batch_size * first.leaf_count;
  if (!is_first) task -= batch_size * first.leaf_count;
  const WarpTree<A> queries = is_first ? first : second;
  const WarpTree<A> targets = is_first ? second : first;
  if (task >= batch_size * queries.leaf_count) return;
  const int64_t cloud = task / queries.leaf_count;
  const Point<A>* leaf = queries.get_leaf(cloud, static_cast<int>(task % queries.leaf_count));
  WarpPacket<A> packet{{leaf[lane_index()]}, shared_leaves + warp_index() * kWarpSize};
  targets.search(cloud, queries.select_pivot(leaf), packet);
  const Query<A>& query = packet.query;
  if (query.point.index != kNoIndex) queries.view.store(cloud, query.point, query.nearest);
}

}  // namespace

void run_chamfer_forward(const ChamferParams& params, Context& context) {
  const CudaDevice device{context};
  const Kernel kernel = kernel_trace.record(select_forward_kernel(params));
  dispatch_precision(params.dtype, [&]<typename A>() {
    if (kernel == Kernel::kBruteForce) {
      for (int side = 0; side < 2; ++side) {
        const Clouds& own = params.sides[side];
        const Clouds& other = params.sides[1 - side];
        const FindNearest<A> scan{{own, params.skips_zero_sum}, {other, params.skips_zero_sum}};
        launch_brute_force(params.batch_size, own.point_count, other.point_count, scan, context);
      }
      return;
    }
    const auto first = WarpTree<A>::build(params, 0, device);
    const auto second = WarpTree<A>::build(params, 1, device);
    const int64_t warps = params.batch_size * (first.leaf_count + second.leaf_count);
    launch<chamfer_forward_kernel<A>>(context,
                                      {ceil_div(warps * kWarpSize, kBlockThreads), kBlockThreads},
                                      params.batch_size, first, second);
  });
}

void run_chamfer_backward(const ChamferParams& params, Context& context) {
  const Kernel kernel = kernel_trace.record(select_backward_kernel(params));
  for_each_needed_gradient(params, [&]<typename A>(const NeighborGradient<A>& own,
                                                   const NeighborGradient<A>& others) {
    if (kernel == Kernel::kSortedGradient)
      return scatter_gradients(params.batch_size, own, others, CudaDevice{context});
    launch_brute_force(params.batch_size, own.queries.clouds.point_count,
                       others.queries.clouds.point_count, SumGradients<A>{own, others}, context);
  });
}

}  // namespace triops::point_cloud
