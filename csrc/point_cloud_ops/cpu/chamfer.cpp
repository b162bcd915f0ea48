// The Chamfer distance on the CPU. A packet has one query in each SIMD lane.
#include "point_cloud_ops/box_tree.h"
#include "point_cloud_ops/cpu/device.h"

namespace triops::point_cloud {
namespace {

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
constexpr bool kBaselineHasFma = true;
#else
constexpr bool kBaselineHasFma = false;
#endif

template <typename A, bool kFma>
class SimdPacket {
 public:
  TRIOPS_INLINE explicit SimdPacket(const Point<A>* queries) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int axis = 0; axis < 3; ++axis) xyz_[axis][lane] = queries[lane].coordinates[axis];
      distances_[lane] = queries[lane].is_valid() ? kInfinity<A> : -1;
      indexes_[lane] = INT32_MAX;
    }
  }

  TRIOPS_INLINE Candidate<A> get_nearest(int lane) const {
    return {distances_[lane], indexes_[lane]};
  }

  TRIOPS_INLINE bool may_improve(const Box<A>& node) const {
    const Box<A> box = node;
    int count = 0;
    TRIOPS_NO_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      count += compute_lane_distance(box, lane) < get_nearest(lane);
    return count > 0;
  }

  TRIOPS_INLINE void compare(const Point<A>& target) {
    const Point<A> point = target;
    TRIOPS_SIMD
    for (int lane = 0; lane < kLanes; ++lane) {
      const A distance = compute_lane_distance(point, lane).distance;
      const bool is_nearer = Candidate<A>{distance, point.index} < get_nearest(lane);
      distances_[lane] = is_nearer ? distance : distances_[lane];
      indexes_[lane] = is_nearer ? point.index : indexes_[lane];
    }
  }

  TRIOPS_INLINE void visit(const Point<A>* leaf) {
    for (int i = 0; i < kLanes; ++i) compare(leaf[i]);
  }

 private:
  template <typename Shape>
  TRIOPS_INLINE Candidate<A> compute_lane_distance(const Shape& shape, int lane) const {
    return compute_distance<kFma>(shape, xyz_[0][lane], xyz_[1][lane], xyz_[2][lane]);
  }

  alignas(64) A xyz_[3][kLanes];
  A distances_[kLanes];
  int32_t indexes_[kLanes];
};

template <typename A>
void find_neighbors(int64_t batch_size, const BoxTree<A, kLanes>& queries,
                    const BoxTree<A, kLanes>& targets) {
  constexpr int64_t kCostPerPacket = 2048;
  const auto run = [&]<SimdLevel kLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t cloud = task / queries.leaf_count;
      const Point<A>* leaf = queries.get_leaf(cloud, static_cast<int>(task % queries.leaf_count));
      SimdPacket<A, kBaselineHasFma || kLevel != SimdLevel::kBaseline> packet(leaf);
      targets.search(cloud, queries.select_pivot(leaf), packet);
      for (int lane = 0; lane < kLanes && leaf[lane].index != kNoIndex; ++lane)
        queries.view.store(cloud, leaf[lane], packet.get_nearest(lane));
    }
  };
  parallel_tasks(batch_size * queries.leaf_count, kCostPerPacket, run);
}

}  // namespace

void run_chamfer_forward(const ChamferParams& params, Context& context) {
  dispatch_precision(params.dtype, [&]<typename A>() {
    const auto first = BoxTree<A, kLanes>::build(params, 0, CpuDevice{context});
    const auto second = BoxTree<A, kLanes>::build(params, 1, CpuDevice{context});
    find_neighbors(params.batch_size, first, second);
    find_neighbors(params.batch_size, second, first);
  });
}

void run_chamfer_backward(const ChamferParams& params, Context& context) {
  for_each_needed_gradient(params, [&](const auto& own, const auto& others) {
    scatter_gradients(params.batch_size, own, others, CpuDevice{context});
  });
}

}  // namespace triops::point_cloud
