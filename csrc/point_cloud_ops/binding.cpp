// Bindings of the Chamfer distance and of gridding.
#include <cmath>

#include "common/torch_utils.h"
#include "point_cloud_ops/params.h"

namespace triops::point_cloud {
namespace {

// Eight entries for each point, and the points of both sides, are counted in 32 bits.
constexpr int64_t kMaxPoints = (INT32_MAX - 1) / kCorners;

Dtype get_precision(const OpContext& context, const Tensor& tensor) {
  const Dtype dtype = get_dtype(tensor);
  if (dtype == get_acc_dtype(dtype)) return dtype;
  context.throw_error("expected float32 or float64, got {}", format_dtype(get_dtype_code(dtype)));
}

int get_point_count(const OpContext& context, const Tensor& tensor) {
  if (tensor.dim() >= 2 && tensor.size(1) <= kMaxPoints) return static_cast<int>(tensor.size(1));
  context.throw_error("expected clouds of fewer than 2^28 points, got {}",
                      format_sizes(tensor.sizes()));
}

ChamferParams make_chamfer_params(OpContext& context, const Tensor& xyz1, const Tensor& xyz2) {
  ChamferParams params{.dtype = get_precision(context, xyz1), .batch_size = xyz1.size(0)};
  for (auto [side, points] : {std::pair{0, &xyz1}, std::pair{1, &xyz2}}) {
    const int count = get_point_count(context, *points);
    params.sides[side] = {count,
                          context.read_tensor(*points, "points", {params.batch_size, count, 3},
                                              get_dtype_code(xyz1))};
  }
  return params;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> chamfer_forward(const Tensor& xyz1, const Tensor& xyz2,
                                                           const OptionalTensor& lengths1,
                                                           const OptionalTensor& lengths2,
                                                           bool skips_zero_sum) {
  OpContext context("chamfer_forward", xyz1);
  ChamferParams params = make_chamfer_params(context, xyz1, xyz2);
  params.skips_zero_sum = skips_zero_sum;
  const auto prepare = [&](Clouds& clouds, const OptionalTensor& lengths) {
    if (lengths) {
      clouds.lengths = context.read_tensor<int64_t>(*lengths, "lengths", {params.batch_size},
                                                    aoti_torch_dtype_int64());
    }
    const std::array<int64_t, 2> sizes{params.batch_size, clouds.point_count};
    std::pair results{context.empty(sizes, get_dtype_code(xyz1)),
                      context.empty(sizes, aoti_torch_dtype_int32())};
    clouds.distances = results.first.mutable_data_ptr();
    clouds.indexes = static_cast<int32_t*>(results.second.mutable_data_ptr());
    return results;
  };
  const auto [distances1, indexes1] = prepare(params.sides[0], lengths1);
  const auto [distances2, indexes2] = prepare(params.sides[1], lengths2);
  run_chamfer_forward(params, context);
  return {distances1, distances2, indexes1, indexes2};
}

// A gradient that is not needed is empty.
std::tuple<Tensor, Tensor> chamfer_backward(const Tensor& xyz1, const Tensor& xyz2,
                                            const Tensor& indexes1, const Tensor& indexes2,
                                            const Tensor& grad1, const Tensor& grad2,
                                            bool needs_grad1, bool needs_grad2) {
  OpContext context("chamfer_backward", xyz1);
  ChamferParams params = make_chamfer_params(context, xyz1, xyz2);
  const auto prepare = [&](Clouds& clouds, const Tensor& indexes, const Tensor& grad,
                           bool is_needed) {
    const std::array<int64_t, 2> sizes{params.batch_size, clouds.point_count};
    clouds.indexes =
        context.read_tensor<int32_t>(indexes, "indexes", sizes, aoti_torch_dtype_int32());
    clouds.distances = context.read_tensor(grad, "grad", sizes, get_dtype_code(xyz1));
    Tensor gradient = context.empty({is_needed ? sizes[0] : 0, sizes[1], 3}, get_dtype_code(xyz1));
    if (is_needed) clouds.grad_points = gradient.mutable_data_ptr();
    return gradient;
  };
  std::tuple gradients{prepare(params.sides[0], indexes1, grad1, needs_grad1),
                       prepare(params.sides[1], indexes2, grad2, needs_grad2)};
  run_chamfer_backward(params, context);
  return gradients;
}

int get_slot_count(const OpContext& context, double slot_count) {
  if (slot_count < INT32_MAX) return static_cast<int>(slot_count);
  context.throw_error("expected a grid of fewer than 2^31 slots, got {}", slot_count);
}

// Returns the grid, the weights and the indexes. With `cells`, `grid_size` only counts them.
std::tuple<Tensor, Tensor, Tensor> gridding_forward(const Tensor& points,
                                                    const OptionalTensor& cells,
                                                    const std::vector<int64_t>& origin,
                                                    const std::vector<int64_t>& grid_size,
                                                    bool has_slot_per_corner, bool skips_zero_sum) {
  OpContext context("gridding_forward", points);
  const int64_t batch_size = points.size(0);
  const int count = get_point_count(context, points);
  const int32_t dtype = get_dtype_code(points);
  GriddingParams params{
      .dtype = get_precision(context, points),
      .batch_size = batch_size,
      .point_count = count,
      .points = context.read_tensor(points, "points", {batch_size, count, 3}, dtype),
      .has_slot_per_corner = has_slot_per_corner,
      .skips_zero_sum = skips_zero_sum};
  double slot_count = has_slot_per_corner ? kCorners : 1;
  for (int axis = 0; axis < 3; ++axis) {
    if (!std::in_range<int>(origin.at(axis)) || grid_size.at(axis) < 1) {
      context.throw_error("expected a 32-bit origin and a positive size, got {} and {}",
                          format_sizes(origin), format_sizes(grid_size));
    }
    slot_count *= static_cast<double>(grid_size[axis]);
    params.origin[axis] = static_cast<int>(origin[axis]);
    params.grid_size[axis] = static_cast<int>(grid_size[axis]);
  }
  params.slot_count = get_slot_count(context, slot_count);
  if (cells)
    params.cells = context.read_tensor<int32_t>(*cells, "cells", {batch_size, count},
                                                aoti_torch_dtype_int32());
  const Tensor grid = context.empty({batch_size, params.slot_count}, dtype);
  const Tensor weights = context.empty({batch_size, count, kCorners, 3}, dtype);
  const Tensor indexes = context.empty({batch_size, count, kCorners}, aoti_torch_dtype_int32());
  params.grid = grid.mutable_data_ptr();
  params.weights = weights.mutable_data_ptr();
  params.indexes = static_cast<int32_t*>(indexes.mutable_data_ptr());
  run_gridding_forward(params, context);
  return {grid, weights, indexes};
}

Tensor gridding_backward(const Tensor& weights, const Tensor& indexes, const Tensor& grad_grid) {
  OpContext context("gridding_backward", weights);
  const int64_t batch_size = weights.size(0);
  const int count = get_point_count(context, weights);
  const int slot_count = get_slot_count(context, static_cast<double>(grad_grid.size(1)));
  const int32_t dtype = get_dtype_code(weights);
  Tensor gradient = context.empty({batch_size, count, 3}, dtype);
  run_gridding_backward(
      {.dtype = get_precision(context, weights),
       .batch_size = batch_size,
       .point_count = count,
       .slot_count = slot_count,
       .weights = context.read_tensor(weights, "weights", {batch_size, count, kCorners, 3}, dtype),
       .indexes = context.read_tensor<int32_t>(indexes, "indexes", {batch_size, count, kCorners},
                                               aoti_torch_dtype_int32()),
       .grid = context.read_tensor(grad_grid, "grad_grid", {batch_size, slot_count}, dtype),
       .points = gradient.mutable_data_ptr()},
      context);
  return gradient;
}

ReverseParams make_reverse_params(OpContext& context, const Tensor& grid, double factor) {
  const int64_t side = grid.size(1);
  get_slot_count(context, std::pow(static_cast<double>(side), 3));
  return {.dtype = get_precision(context, grid),
          .batch_size = grid.size(0),
          .side = static_cast<int>(side),
          .factor = factor,
          .grid = context.read_tensor(grid, "grid", {grid.size(0), side, side, side},
                                      get_dtype_code(grid))};
}

Tensor reverse_forward(const Tensor& grid, double factor) {
  OpContext context("gridding_reverse_forward", grid);
  ReverseParams params = make_reverse_params(context, grid, factor);
  const int vertex_count = params.side * params.side * params.side;
  Tensor points = context.empty({params.batch_size, vertex_count, 3}, get_dtype_code(grid));
  params.points = points.mutable_data_ptr();
  run_reverse_forward(params, context);
  return points;
}

Tensor reverse_backward(const Tensor& grid, const Tensor& grad_points, double factor) {
  OpContext context("gridding_reverse_backward", grid);
  ReverseParams params = make_reverse_params(context, grid, factor);
  const int vertex_count = params.side * params.side * params.side;
  params.points = context.read_tensor(grad_points, "grad_points",
                                      {params.batch_size, vertex_count, 3}, get_dtype_code(grid));
  Tensor gradient = context.empty(grid.sizes(), get_dtype_code(grid));
  params.grad_grid = gradient.mutable_data_ptr();
  run_reverse_backward(params, context);
  return gradient;
}

}  // namespace

TRIOPS_IMPLEMENT(library) {
  library.impl("chamfer_forward", TORCH_BOX(&chamfer_forward));
  library.impl("chamfer_backward", TORCH_BOX(&chamfer_backward));
  library.impl("gridding_forward", TORCH_BOX(&gridding_forward));
  library.impl("gridding_backward", TORCH_BOX(&gridding_backward));
  library.impl("gridding_reverse_forward", TORCH_BOX(&reverse_forward));
  library.impl("gridding_reverse_backward", TORCH_BOX(&reverse_backward));
}

}  // namespace triops::point_cloud
