// The arithmetic of the Chamfer distance, for the CPU and the GPU.
#pragma once

#include <cmath>

#include "point_cloud_ops/device.h"

namespace triops::point_cloud {

template <typename A>
constexpr A kInfinity = std::numeric_limits<A>::infinity();

// A point that is padding, or not finite, has NaN coordinates: no comparison selects it.
template <typename A>
struct alignas(4 * sizeof(A)) Point {
  A coordinates[3];
  int32_t index;

  TRIOPS_INLINE bool is_valid() const { return !std::isnan(coordinates[0]); }
};

// A point of the other cloud. Candidates are ordered by distance, and then by index.
template <typename A>
struct Candidate {
  A distance = kInfinity<A>;
  int32_t index = INT32_MAX;

  TRIOPS_INLINE bool operator<(const Candidate& other) const {
    // With no branch, so that the CPU's loops vectorize.
    const bool wins_tie = (distance == other.distance) & (index < other.index);
    return (distance < other.distance) | wins_tie;
  }
};

// The roundings are explicit, so that the result grows with each |component| at every call site.
// That makes the distance to a box an exact lower bound on the distances to its points.
template <bool kFma, typename A>
TRIOPS_INLINE A compute_squared_norm(A x, A y, A z) {
  if constexpr (kFma) return std::fma(z, z, std::fma(y, y, x * x));
  return x * x + y * y + z * z;
}

template <bool kFma, typename A>
TRIOPS_INLINE Candidate<A> compute_distance(const Point<A>& point, A x, A y, A z) {
  const A* target = point.coordinates;
  return {compute_squared_norm<kFma>(target[0] - x, target[1] - y, target[2] - z), point.index};
}

template <typename A>
struct alignas(4 * sizeof(A)) Box {
  A low[3] = {kInfinity<A>, kInfinity<A>, kInfinity<A>};
  int32_t min_index = INT32_MAX;
  A high[3] = {-kInfinity<A>, -kInfinity<A>, -kInfinity<A>};

  TRIOPS_INLINE void extend(const A* other_low, const A* other_high, int32_t index) {
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = min(low[axis], other_low[axis]);
      high[axis] = max(high[axis], other_high[axis]);
    }
    min_index = min(min_index, index);
  }
};

// No point of the box comes before this. The index prunes a million identical points.
template <bool kFma, typename A>
TRIOPS_INLINE Candidate<A> compute_distance(const Box<A>& box, A x, A y, A z) {
  const auto get_gap = [&](int axis, A value) TRIOPS_LAMBDA_INLINE {
    return max(max(box.low[axis] - value, value - box.high[axis]), A(0));
  };
  return {compute_squared_norm<kFma>(get_gap(0, x), get_gap(1, y), get_gap(2, z)), box.min_index};
}

// The points of one side, and its results.
template <typename A>
struct CloudView {
  Clouds clouds;
  bool skips_zero_sum;

  TRIOPS_INLINE int64_t get_offset(int64_t cloud, int index) const {
    return cloud * clouds.point_count + index;
  }

  TRIOPS_INLINE const A* get_coordinates(int64_t cloud, int index) const {
    return static_cast<const A*>(clouds.points) + 3 * get_offset(cloud, index);
  }

  TRIOPS_INLINE int get_length(int64_t cloud) const {
    if (clouds.lengths == nullptr) return clouds.point_count;
    return static_cast<int>(clamp<int64_t>(clouds.lengths[cloud], 0, clouds.point_count));
  }

  TRIOPS_INLINE bool is_padding(int64_t cloud, int index) const {
    return index >= get_length(cloud) ||
           (skips_zero_sum && has_zero_sum(get_coordinates(cloud, index)));
  }

  TRIOPS_INLINE Point<A> load(int64_t cloud, int index) const {
    const A* xyz = get_coordinates(cloud, index);
    if (are_finite(xyz) && !is_padding(cloud, index)) return {{xyz[0], xyz[1], xyz[2]}, index};
    return {{quiet_nan<A>(), quiet_nan<A>(), quiet_nan<A>()}, index};
  }

  TRIOPS_INLINE void store(int64_t cloud, const Point<A>& query, Candidate<A> nearest) const {
    if (!query.is_valid()) nearest = {is_padding(cloud, query.index) ? 0 : quiet_nan<A>()};
    const int64_t offset = get_offset(cloud, query.index);
    static_cast<A*>(clouds.distances)[offset] = nearest.distance;
    clouds.indexes[offset] = nearest.index == INT32_MAX ? kNoIndex : nearest.index;
  }
};

// Each entry is a point of `queries`, and its slot is its neighbor in `targets`.
template <typename A>
struct NeighborGradient {
  static constexpr int kWidth = 3;
  CloudView<A> queries;
  CloudView<A> targets;

  TRIOPS_INLINE int get_slot(int64_t cloud, int index) const {
    return queries.clouds.indexes[queries.get_offset(cloud, index)];
  }

  // The gradient of the neighbor. That of the query is its negative.
  TRIOPS_INLINE void get_values(int64_t cloud, int index, A* values) const {
    const A grad =
        static_cast<const A*>(queries.clouds.distances)[queries.get_offset(cloud, index)];
    const A* query = queries.get_coordinates(cloud, index);
    const A* neighbor = targets.get_coordinates(cloud, get_slot(cloud, index));
    for (int axis = 0; axis < 3; ++axis) values[axis] = 2 * grad * (neighbor[axis] - query[axis]);
  }

  TRIOPS_INLINE A* get_query_gradient(int64_t cloud, int index) const {
    return static_cast<A*>(queries.clouds.grad_points) + 3 * queries.get_offset(cloud, index);
  }

  // Writes the query's gradient.
  TRIOPS_INLINE void operator()(int64_t cloud, int index) const {
    A values[3] = {};
    const int slot = get_slot(cloud, index);
    if (slot >= 0 && slot < targets.clouds.point_count) get_values(cloud, index, values);
    A* grad = get_query_gradient(cloud, index);
    for (int axis = 0; axis < 3; ++axis) grad[axis] = 0 - values[axis];
  }
};

// Calls body(own, others) for each side that needs a gradient. Its points are the queries of `own`.
template <typename Body>
void for_each_needed_gradient(const ChamferParams& params, const Body& body) {
  dispatch_precision(params.dtype, [&]<typename A>() {
    for (int side = 0; side < 2; ++side) {
      const CloudView<A> own{params.sides[side]};
      const CloudView<A> other{params.sides[1 - side]};
      if (own.clouds.grad_points != nullptr)
        body(NeighborGradient<A>{own, other}, NeighborGradient<A>{other, own});
    }
  });
}

template <typename A, DevicePrimitives Device>
void scatter_gradients(int64_t batch_size, const NeighborGradient<A>& own,
                       const NeighborGradient<A>& others, const Device& device) {
  const int count = own.queries.clouds.point_count;
  device.for_each(batch_size, count, own);
  device.scatter_add(batch_size, others.queries.clouds.point_count, count, others,
                     own.get_query_gradient(0, 0));
}

}  // namespace triops::point_cloud
