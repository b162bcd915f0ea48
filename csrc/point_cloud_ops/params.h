// What the point cloud bindings hand to the CPU and CUDA kernels. All tensors are contiguous, and
// the untyped ones are float32 or float64.
#pragma once

#include <array>

#include "common/context.h"
#include "common/dtype.h"

namespace triops::point_cloud {

constexpr int kCorners = 8;  // Of a cell. Bits 2, 1 and 0 of a corner select its x, y and z.
constexpr int32_t kNoIndex = -1;

// One side of a Chamfer distance.
struct Clouds {
  int point_count;
  const void* points;      // (batch_size, point_count, 3)
  const int64_t* lengths;  // (batch_size), or null. Later points are padding.
  void* distances;         // (batch_size, point_count). Backward has their gradient here.
  int32_t* indexes;        // (batch_size, point_count), into the other side.
  void* grad_points;       // Backward only. Null if it is not needed.
};

struct ChamferParams {
  Dtype dtype;
  int64_t batch_size;
  std::array<Clouds, 2> sides;
  bool skips_zero_sum;  // Whether a point whose coordinates sum to zero is padding.
};

struct GriddingParams {
  Dtype dtype;
  int64_t batch_size;
  int point_count;
  int slot_count;    // In one cloud's grid.
  void* weights;     // (batch_size, point_count, kCorners, 3)
  int32_t* indexes;  // (batch_size, point_count, kCorners), of slots.
  void* grid;        // (batch_size, slot_count). Backward has its gradient here.
  void* points;      // (batch_size, point_count, 3). Backward writes their gradient here.

  // Forward only.
  int origin[3];
  int grid_size[3];
  const int32_t* cells;  // If set, (batch_size, point_count): a slot is cell * kCorners + corner.
  bool has_slot_per_corner;  // Otherwise the cells around a vertex share its slot.
  bool skips_zero_sum;
};

struct ReverseParams {
  Dtype dtype;
  int64_t batch_size;
  int side;
  double factor;     // Multiplies the points.
  const void* grid;  // (batch_size, side^3)
  void* points;      // (batch_size, side^3, 3). Backward has their gradient here.
  void* grad_grid;   // Backward only.
};

void run_chamfer_forward(const ChamferParams& params, Context& context);
void run_chamfer_backward(const ChamferParams& params, Context& context);
void run_gridding_forward(const GriddingParams& params, Context& context);
void run_gridding_backward(const GriddingParams& params, Context& context);
void run_reverse_forward(const ReverseParams& params, Context& context);
void run_reverse_backward(const ReverseParams& params, Context& context);

// Calls body<float>() or body<double>().
template <typename Body>
void dispatch_precision(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFloat64) return body.template operator()<double>();
  body.template operator()<float>();
}

}  // namespace triops::point_cloud
