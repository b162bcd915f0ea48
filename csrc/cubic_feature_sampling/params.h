// What the cubic feature sampling bindings hand to the CPU and CUDA kernels.
#pragma once

#include "common/context.h"
#include "common/dtype.h"
#include "common/int_math.h"
#include "common/macros.h"

namespace triops::cubic {

// A row is the feature vector of one neighbor of one point. The rows of a cloud, and the vertices
// of a grid, are each fewer than 2^31.
struct Shape {
  int64_t batch_size;
  int64_t channels;
  int points;
  int neighborhood_size;  // A point takes twice this many vertices along each axis.
  int grid_size[3];

  TRIOPS_INLINE int neighbors() const {
    return 8 * neighborhood_size * neighborhood_size * neighborhood_size;
  }
  TRIOPS_INLINE int rows() const { return points * neighbors(); }
  TRIOPS_INLINE int vertices() const { return grid_size[0] * grid_size[1] * grid_size[2]; }
};

struct RowStrides {
  int64_t cloud;
  int64_t point;
  int64_t neighbor;
  int64_t channel;
};

// The grid is contiguous or channels-last. Rows have any strides, but in forward a point's are
// dense.
struct Params {
  Dtype dtype;
  Shape shape;
  bool channels_last;
  RowStrides strides;
  TypeErasedArray points;
  bool normalized;         // Whether the points are in [-1, 1], not in grid units.
  const int32_t* indexes;  // If set, each row's vertex, in place of the points.

  TRIOPS_INLINE int64_t grid_offset(int64_t cloud, int64_t channel, int vertex) const {
    const int64_t within =
        channels_last ? vertex * shape.channels + channel : channel * shape.vertices() + vertex;
    return cloud * shape.channels * shape.vertices() + within;
  }
};

// Backward mostly needs the rows sorted by vertex, and forward is often faster with them. This is
// the number of words of `sorted_keys` where forward sorts, and otherwise zero.
int64_t get_sort_buffer_size(const Params& params, bool for_backward);

// `indexes`, if not null, receives each row's vertex. `sorted_keys` has get_sort_buffer_size()
// words.
void run_forward(const Params& params, const void* grid, void* rows, int32_t* indexes,
                 int32_t* sorted_keys, Context& context);

// `sorted_keys` is what run_forward() made from the same points, or null.
void run_backward(const Params& params, const void* grad_rows, void* grad_grid,
                  const int32_t* sorted_keys, Context& context);

}  // namespace triops::cubic
