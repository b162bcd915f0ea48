// Gridding and its reverse, for the CPU and the GPU.
#pragma once

#include <cmath>

#include "common/fast_divmod.h"
#include "point_cloud_ops/device.h"

namespace triops::point_cloud {

// 1 if `corner` is at the upper end of `axis`, and otherwise 0.
TRIOPS_INLINE int get_corner_offset(int corner, int axis) { return corner >> (2 - axis) & 1; }

// Each entry is one corner of a point's cell.
template <typename A>
struct CornerWeights {
  static constexpr int kWidth = 1;
  GriddingParams params;

  TRIOPS_INLINE int64_t get_offset(int64_t cloud, int entry) const {
    return cloud * params.point_count * kCorners + entry;
  }

  TRIOPS_INLINE A* get_weights(int64_t cloud, int entry) const {
    return static_cast<A*>(params.weights) + 3 * get_offset(cloud, entry);
  }

  TRIOPS_INLINE int get_slot(int64_t cloud, int entry) const {
    return params.indexes[get_offset(cloud, entry)];
  }

  TRIOPS_INLINE void get_values(int64_t cloud, int entry, A* values) const {
    const A* weights = get_weights(cloud, entry);
    *values = weights[0] * weights[1] * weights[2];
  }

  // Writes the entry's weights and slot.
  TRIOPS_INLINE void operator()(int64_t cloud, int entry) const {
    const int64_t point = get_offset(cloud, entry) / kCorners;
    const int corner = entry % kCorners;
    const A* xyz = static_cast<const A*>(params.points) + 3 * point;
    const bool is_valid = are_finite(xyz) && !(params.skips_zero_sum && has_zero_sum(xyz));
    bool is_inside = true;
    int64_t slot = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const int offset = get_corner_offset(corner, axis);
      const A lower = std::floor(xyz[axis]);
      const A fraction = xyz[axis] - lower;
      get_weights(cloud, entry)[axis] = is_valid ? (offset == 1 ? fraction : 1 - fraction) : 0;
      const double vertex = double{lower} + offset - params.origin[axis];
      is_inside = is_inside && vertex >= 0 && vertex < params.grid_size[axis];
      slot = slot * params.grid_size[axis] + (is_inside ? static_cast<int>(vertex) : 0);
    }
    if (params.cells != nullptr) {
      slot = params.cells[point];
      is_inside = slot >= 0 && slot < params.slot_count / kCorners;
    }
    if (params.has_slot_per_corner) slot = slot * kCorners + corner;
    params.indexes[get_offset(cloud, entry)] =
        is_valid && is_inside ? static_cast<int32_t>(slot) : kNoIndex;
  }
};

template <typename A>
struct PointGradient {
  CornerWeights<A> corners;

  TRIOPS_INLINE void operator()(int64_t cloud, int point) const {
    const GriddingParams& params = corners.params;
    A sums[3] = {};
    for (int corner = 0; corner < kCorners; ++corner) {
      const int slot = corners.get_slot(cloud, point * kCorners + corner);
      if (slot < 0 || slot >= params.slot_count) continue;
      const A grad = static_cast<const A*>(params.grid)[cloud * params.slot_count + slot];
      const A* weights = corners.get_weights(cloud, point * kCorners + corner);
      for (int axis = 0; axis < 3; ++axis) {
        const A term = grad * weights[(axis + 1) % 3] * weights[(axis + 2) % 3];
        sums[axis] += get_corner_offset(corner, axis) == 1 ? term : -term;
      }
    }
    A* result = static_cast<A*>(params.points) + 3 * (cloud * params.point_count + point);
    for (int axis = 0; axis < 3; ++axis) result[axis] = sums[axis];
  }
};

// A cell is named by its upper corner.
template <typename A>
struct CellGrid {
  ReverseParams params;
  FastDivmod side;
  int vertex_count;

  explicit CellGrid(const ReverseParams& params)
      : params(params),
        side(max(params.side, 1)),
        vertex_count(params.side * params.side * params.side) {}

  struct Position {
    int of[3];
  };

  TRIOPS_INLINE Position get_position(int vertex) const {
    const int row = side.quotient(vertex);
    return {{side.quotient(row), side.remainder(row), side.remainder(vertex)}};
  }

  // From the vertex at `corner` to its cell's upper corner.
  TRIOPS_INLINE int get_distance(int corner) const {
    int distance = 0;
    for (int axis = 0; axis < 3; ++axis)
      distance = distance * side.value() + 1 - get_corner_offset(corner, axis);
    return distance;
  }

  // The weighted mean of a cell's vertices, from its lower corner.
  struct Mean {
    bool exists = false;
    A inverse_total = 0;
    A fractions[3] = {};
  };

  TRIOPS_INLINE Mean compute_mean(int64_t cloud, int cell, const Position& position) const {
    constexpr double kMinTotalWeight = 1e-6;
    if (position.of[0] == 0 || position.of[1] == 0 || position.of[2] == 0) return {};
    const A* upper_corner = static_cast<const A*>(params.grid) + cloud * vertex_count + cell;
    A total = 0;
    A uppers[3] = {};
    for (int corner = 0; corner < kCorners; ++corner) {
      const A weight = upper_corner[-get_distance(corner)];
      total += weight;
      for (int axis = 0; axis < 3; ++axis) {
        if (get_corner_offset(corner, axis) == 1) uppers[axis] += weight;
      }
    }
    if (total < static_cast<A>(kMinTotalWeight)) return {};
    const A inverse = 1 / total;
    return {true, inverse, {uppers[0] * inverse, uppers[1] * inverse, uppers[2] * inverse}};
  }

  TRIOPS_INLINE A* get_point(int64_t cloud, int cell) const {
    return static_cast<A*>(params.points) + 3 * (cloud * vertex_count + cell);
  }

  // Writes a cell's point.
  TRIOPS_INLINE void operator()(int64_t cloud, int cell) const {
    const Position position = get_position(cell);
    const Mean mean = compute_mean(cloud, cell, position);
    for (int axis = 0; axis < 3; ++axis) {
      const int lower = position.of[axis] - 1 - params.side / 2;
      get_point(cloud, cell)[axis] = mean.exists ? (static_cast<A>(lower) + mean.fractions[axis]) *
                                                       static_cast<A>(params.factor)
                                                 : 0;
    }
  }
};

// What a cell adds to the gradient of a vertex, as an affine function of the vertex's corner.
template <typename A>
struct alignas(4 * sizeof(A)) CellGradient {
  A slopes[3];
  A intercept;
};

template <typename A>
struct DifferentiateCells {
  CellGrid<A> grid;
  CellGradient<A>* cells;

  TRIOPS_INLINE void operator()(int64_t cloud, int cell) const {
    const auto mean = grid.compute_mean(cloud, cell, grid.get_position(cell));
    CellGradient<A> gradient{};
    for (int axis = 0; axis < 3 && mean.exists; ++axis) {
      gradient.slopes[axis] = grid.get_point(cloud, cell)[axis] *
                              static_cast<A>(grid.params.factor) * mean.inverse_total;
      gradient.intercept -= gradient.slopes[axis] * mean.fractions[axis];
    }
    cells[cloud * grid.vertex_count + cell] = gradient;
  }
};

template <typename A>
struct GatherCellGradients {
  CellGrid<A> grid;
  const CellGradient<A>* cells;

  TRIOPS_INLINE void operator()(int64_t cloud, int vertex) const {
    const int64_t offset = cloud * grid.vertex_count + vertex;
    const auto position = grid.get_position(vertex);
    A sum = 0;
    for (int corner = 0; corner < kCorners; ++corner) {
      bool has_cell = true;
      for (int axis = 0; axis < 3; ++axis)
        has_cell =
            has_cell && position.of[axis] + 1 - get_corner_offset(corner, axis) < grid.params.side;
      if (!has_cell) continue;
      const CellGradient<A> cell = cells[offset + grid.get_distance(corner)];
      A term = cell.intercept;
      for (int axis = 0; axis < 3; ++axis) {
        if (get_corner_offset(corner, axis) == 1) term += cell.slopes[axis];
      }
      sum += term;
    }
    static_cast<A*>(grid.params.grad_grid)[offset] = sum;
  }
};

template <DevicePrimitives Device>
void compute_grid(const GriddingParams& params, const Device& device) {
  dispatch_precision(params.dtype, [&]<typename A>() {
    const CornerWeights<A> corners{params};
    const int entry_count = params.point_count * kCorners;
    A* grid = static_cast<A*>(params.grid);
    device.for_each(params.batch_size, entry_count, corners);
    device.fill_zero(grid, params.batch_size * params.slot_count);
    device.scatter_add(params.batch_size, entry_count, params.slot_count, corners, grid);
  });
}

template <DevicePrimitives Device>
void compute_point_gradient(const GriddingParams& params, const Device& device) {
  dispatch_precision(params.dtype, [&]<typename A>() {
    device.for_each(params.batch_size, params.point_count, PointGradient<A>{{params}});
  });
}

template <DevicePrimitives Device>
void compute_cell_points(const ReverseParams& params, const Device& device) {
  dispatch_precision(params.dtype, [&]<typename A>() {
    const CellGrid<A> grid(params);
    device.for_each(params.batch_size, grid.vertex_count, grid);
  });
}

template <DevicePrimitives Device>
void compute_grid_gradient(const ReverseParams& params, const Device& device) {
  dispatch_precision(params.dtype, [&]<typename A>() {
    const CellGrid<A> grid(params);
    Context& context = device.context;
    auto* cells = context.allocate<CellGradient<A>>(params.batch_size * grid.vertex_count);
    device.for_each(params.batch_size, grid.vertex_count, DifferentiateCells<A>{grid, cells});
    device.for_each(params.batch_size, grid.vertex_count, GatherCellGradients<A>{grid, cells});
  });
}

}  // namespace triops::point_cloud
