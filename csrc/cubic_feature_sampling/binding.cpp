// Bindings of cubic feature sampling.
#include "common/torch_utils.h"
#include "cubic_feature_sampling/params.h"

namespace triops::cubic {
namespace {

// `grid` is (B, C, X, Y, Z), and `rows` is (B, N, neighbors, C).
Params make_params(const OpContext& context, Sizes grid, bool channels_last, const Tensor& rows,
                   int64_t neighborhood_size) {
  constexpr double kMaxIndex = 0x7ffe0000;
  if (grid.size() != 5 || rows.dim() != 4) {
    context.throw_error("expected a 5-D grid and 4-D rows, got {} and {}", format_sizes(grid),
                        format_sizes(rows.sizes()));
  }
  const auto product = [](int64_t a, int64_t b, int64_t c) {
    return static_cast<double>(max<int64_t>(a, 1)) * static_cast<double>(max<int64_t>(b, 1)) *
           static_cast<double>(max<int64_t>(c, 1));
  };
  const double row_count = 8 * product(neighborhood_size, neighborhood_size, neighborhood_size) *
                           product(rows.size(1), 1, 1);
  if (neighborhood_size <= 0 || row_count >= kMaxIndex ||
      product(grid[2], grid[3], grid[4]) >= kMaxIndex || grid[1] >= INT32_MAX / 2) {
    context.throw_error(
        "expected fewer than 2^31 rows per cloud and vertices per grid, got {} points, "
        "neighborhood_size {} and grid {}",
        rows.size(1), neighborhood_size, format_sizes(grid));
  }
  const Shape shape{.batch_size = grid[0],
                    .channels = grid[1],
                    .points = static_cast<int>(rows.size(1)),
                    .neighborhood_size = static_cast<int>(neighborhood_size),
                    .grid_size = {static_cast<int>(grid[2]), static_cast<int>(grid[3]),
                                  static_cast<int>(grid[4])}};
  context.check_tensor(rows, "rows",
                       {shape.batch_size, shape.points, shape.neighbors(), shape.channels});
  const Sizes strides = rows.strides();
  return {
      .dtype = get_dtype(rows),
      .shape = shape,
      .channels_last = channels_last,
      .strides = {
          .cloud = strides[0], .point = strides[1], .neighbor = strides[2], .channel = strides[3]}};
}

void set_points(OpContext& context, Params& params, const Tensor& points, bool normalized) {
  params.points =
      context.get_array(points, "ptcloud", {params.shape.batch_size, params.shape.points, 3});
  params.normalized = normalized;
}

void check_indexes_shape(const OpContext& context, const Shape& shape, const Tensor& indexes) {
  context.check_tensor(indexes, "indexes", {shape.batch_size, shape.points, shape.neighbors()},
                       aoti_torch_dtype_int32());
}

// Fills `rows`, and `indexes` if given. Returns the sorted keys, if forward sorts, for backward.
OptionalTensor gather_into(const Tensor& rows, const OptionalTensor& indexes, const Tensor& points,
                           const Tensor& grid, int64_t neighborhood_size, bool normalized,
                           bool for_backward) {
  OpContext context("cubic_forward", grid);
  Params params =
      make_params(context, grid.sizes(), is_channels_last(grid), rows, neighborhood_size);
  set_points(context, params, points, normalized);
  if (params.shape.batch_size * params.shape.rows() == 0) return std::nullopt;
  const int64_t channels = params.shape.channels;
  context.check_tensor(rows, "rows", rows.sizes(), get_dtype_code(grid));
  if ((channels > 1 && params.strides.channel != 1) ||
      (channels > 0 && params.strides.neighbor != channels)) {
    context.throw_error("expected rows that are dense for each point, got strides {}",
                        format_sizes(rows.strides()));
  }
  int32_t* vertices = nullptr;
  if (indexes) {
    check_indexes_shape(context, params.shape, *indexes);
    if (!indexes->is_contiguous() || !is_vector_aligned(indexes->const_data_ptr())) {
      context.throw_error("expected contiguous, 16-byte aligned indexes, got strides {} at {}",
                          format_sizes(indexes->strides()), indexes->const_data_ptr());
    }
    vertices = static_cast<int32_t*>(indexes->mutable_data_ptr());
  }
  OptionalTensor sorted_keys;
  if (const int64_t buffer_size = get_sort_buffer_size(params, for_backward); buffer_size > 0) {
    sorted_keys = context.empty({buffer_size}, {1}, aoti_torch_dtype_int32());
  }
  run_forward(params, context.contiguous_or_channels_last(grid).const_data_ptr(),
              rows.mutable_data_ptr(), vertices,
              sorted_keys ? static_cast<int32_t*>(sorted_keys->mutable_data_ptr()) : nullptr,
              context);
  return sorted_keys;
}

std::tuple<Tensor, OptionalTensor> forward(const Tensor& points, const Tensor& grid,
                                           int64_t neighborhood_size, bool normalized,
                                           bool for_backward) {
  const OpContext context("cubic_forward", grid);
  if (neighborhood_size <= 0 || neighborhood_size >= 1024) {
    context.throw_error("expected neighborhood_size in [1, 1023], got {}", neighborhood_size);
  }
  const Tensor rows =
      context.empty({grid.size(0), points.size(1),
                     8 * neighborhood_size * neighborhood_size * neighborhood_size, grid.size(1)},
                    get_dtype_code(grid));
  return {rows, gather_into(rows, std::nullopt, points, grid, neighborhood_size, normalized,
                            for_backward)};
}

Tensor sample(const Tensor& points, const Tensor& grid, int64_t neighborhood_size,
              bool normalized) {
  return std::get<0>(forward(points, grid, neighborhood_size, normalized, false));
}

// `points_or_indices` is the points, or the int32 indexes that gather_into() wrote.
Tensor backward(const Tensor& grad_rows, const Tensor& points_or_indices,
                const OptionalTensor& sorted_keys, int64_t size_x, int64_t size_y, int64_t size_z,
                bool channels_last, int64_t neighborhood_size, bool normalized) {
  OpContext context("cubic_backward", grad_rows);
  const std::array<int64_t, 5> grid{grad_rows.size(0), grad_rows.size(3), size_x, size_y, size_z};
  Params params = make_params(context, grid, channels_last, grad_rows, neighborhood_size);
  if (get_dtype_code(points_or_indices) == aoti_torch_dtype_int32()) {
    check_indexes_shape(context, params.shape, points_or_indices);
    params.indexes =
        static_cast<const int32_t*>(context.contiguous(points_or_indices).const_data_ptr());
  } else {
    set_points(context, params, points_or_indices, normalized);
  }
  if (sorted_keys)
    context.check_tensor(*sorted_keys, "sorted_keys", {get_sort_buffer_size(params, true)},
                         aoti_torch_dtype_int32());
  Tensor gradient =
      context.empty(grid, get_dense_strides(grid, channels_last), get_dtype_code(grad_rows));
  if (gradient.numel() == 0) return gradient;
  run_backward(params, grad_rows.const_data_ptr(), gradient.mutable_data_ptr(),
               sorted_keys ? static_cast<const int32_t*>(sorted_keys->const_data_ptr()) : nullptr,
               context);
  return gradient;
}

}  // namespace

TRIOPS_IMPLEMENT(library) {
  library.impl("cubic_sample", TORCH_BOX(&sample));
  library.impl("cubic_forward", TORCH_BOX(&forward));
  library.impl("cubic_gather_into", TORCH_BOX(&gather_into));
  library.impl("cubic_backward", TORCH_BOX(&backward));
}

}  // namespace triops::cubic
