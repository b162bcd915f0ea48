// Which vertex each row reads, for the CPU and the GPU.
#pragma once

#include <cmath>

#include "common/fast_divmod.h"
#include "cubic_feature_sampling/params.h"

namespace triops::cubic {

// In place of a vertex: the row is zeros, or NaN.
constexpr int kOutside = -1;
constexpr int kNanPoint = -2;

// Forward only copies, so an element is a word of its size. Calls `body` with the NaN as one.
template <typename Body>
void dispatch_nan(Dtype dtype, const Body& body) {
  dispatch_dtype(
      dtype, [&]<typename T>() { body(bit_cast<Bits<T>>(from_acc_type<T>(quiet_nan<Acc<T>>()))); });
}

// x * half + half with the product rounded first. A fused multiply-add would move points that lie
// on a cell's boundary into another cell than the original kernel's.
template <typename A>
TRIOPS_INLINE A to_grid_units(A x, A half) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(A) == 8) return __dmul_rn(x, half) + half;
  return __fmul_rn(static_cast<float>(x), static_cast<float>(half)) + half;
#else
  const volatile A product = x * half;
  return product + half;
#endif
}

// The first vertex of a point's neighborhood. Unsigned, so that one comparison finds the outside.
struct Corner {
  uint32_t along[3];
  bool defined;
};

class Locator {
 public:
  explicit Locator(const Params& params)
      : params_(params),
        neighbors_(params.shape.neighbors()),
        side_(2 * int64_t{params.shape.neighborhood_size}) {}

  TRIOPS_INLINE const Params& params() const { return params_; }

  TRIOPS_INLINE int get_point_index(int row) const { return neighbors_.quotient(row); }

  TRIOPS_INLINE Corner corner(int64_t cloud, int point) const {
    const int64_t first = (cloud * params_.shape.points + point) * 3;
    return params_.points.visit([&](const auto* points) { return compute_corner(points + first); });
  }

  // Those of kCount points that are `step` apart, with all loads first. Past the end, the last
  // repeats.
  template <int kCount>
  TRIOPS_INLINE void corners(int64_t cloud, int first, int step, Corner* corners) const {
    params_.points.visit([&](const auto* points) {
      points += cloud * params_.shape.points * 3;
      std::decay_t<decltype(*points)> loaded[kCount][3];
      for (int i = 0; i < kCount; ++i) {
        const auto* point = points + int64_t{3} * min(first + i * step, params_.shape.points - 1);
        for (int axis = 0; axis < 3; ++axis) loaded[i][axis] = point[axis];
      }
      for (int i = 0; i < kCount; ++i) corners[i] = compute_corner(loaded[i]);
    });
  }

  TRIOPS_INLINE int vertex(const Corner& corner, int i, int j, int k) const {
    const int* grid_size = params_.shape.grid_size;
    const uint32_t x = corner.along[0] + i;
    const uint32_t y = corner.along[1] + j;
    const uint32_t z = corner.along[2] + k;
    const bool inside = x < static_cast<uint32_t>(grid_size[0]) &&
                        y < static_cast<uint32_t>(grid_size[1]) &&
                        z < static_cast<uint32_t>(grid_size[2]);
    if (!corner.defined) return kNanPoint;
    return inside ? static_cast<int>((x * grid_size[1] + y) * grid_size[2] + z) : kOutside;
  }

  // The vertices of `kCount` consecutive rows of one point, from a multiple of kCount on.
  template <int kCount>
  TRIOPS_INLINE void vertices(int64_t cloud, int row, int* vertices) const {
    if (params_.indexes != nullptr) {
      for (int i = 0; i < kCount; ++i) {
        const int index = params_.indexes[cloud * params_.shape.rows() + row + i];
        vertices[i] = index >= 0 && index < params_.shape.vertices() ? index : kOutside;
      }
      return;
    }
    const Corner first = corner(cloud, get_point_index(row));
    const int line = side_.quotient(neighbors_.remainder(row));
    int i = side_.quotient(line);
    int j = side_.remainder(line);
    int k = side_.remainder(neighbors_.remainder(row));
    for (int done = 0; done < kCount; ++done) {
      vertices[done] = vertex(first, i, j, k);
      // A side is even, so a line can only end on an odd row.
      ++k;
      if (done % 2 == 0 || k < side_.value()) continue;
      k = 0;
      j = j + 1 < side_.value() ? j + 1 : 0;
      i += j == 0 ? 1 : 0;
    }
  }

  TRIOPS_INLINE int64_t row_offset(int64_t cloud, int row) const {
    const RowStrides& strides = params_.strides;
    return cloud * strides.cloud + get_point_index(row) * strides.point +
           neighbors_.remainder(row) * strides.neighbor;
  }

 private:
  template <typename T>
  TRIOPS_INLINE Corner compute_corner(const T* point) const {
    using A = Acc<T>;
    constexpr A kFar = A(0x7fff0000);  // Beyond any grid, and still an int.
    Corner corner{{}, true};
    for (int axis = 0; axis < 3; ++axis) {
      A p = to_acc_type(point[axis]);
      corner.defined &= !std::isnan(p);
      if (params_.normalized)
        p = to_grid_units(p, static_cast<A>(params_.shape.grid_size[axis]) / 2);
      const auto cell = static_cast<int>(p > -kFar && p < kFar ? std::floor(p) : kFar);
      corner.along[axis] = static_cast<uint32_t>(cell - params_.shape.neighborhood_size + 1);
    }
    return corner;
  }

  Params params_;
  FastDivmod neighbors_;
  FastDivmod side_;
};

}  // namespace triops::cubic
