// Bindings of precise RoI pooling.
#include "common/torch_utils.h"
#include "prroi_pool/params.h"

namespace triops::prroi {
namespace {

Params make_params(OpContext& context, Sizes map, Dtype dtype, bool channels_last,
                   const Tensor& rois, int64_t pooled_height, int64_t pooled_width,
                   double spatial_scale) {
  constexpr int64_t kMaxSide = int64_t{1} << 24U;
  if (map.size() != 4 || map[2] > kMaxSide || map[3] > kMaxSide ||
      map[2] * map[3] > int64_t{1} << 35U) {
    context.throw_error(
        "expected features (B, C, H, W) with sides of at most 2^24 and at most 2^35 pixels, got {}",
        format_sizes(map));
  }
  if (rois.size(0) >= INT32_MAX / 2) {
    context.throw_error("expected fewer than 2^30 rois, got {}", rois.size(0));
  }
  if (pooled_height <= 0 || pooled_width <= 0 || pooled_height > kMaxSide / pooled_width) {
    context.throw_error("expected 1 to 2^24 bins, got {} x {}", pooled_height, pooled_width);
  }
  const int64_t count = rois.size(0);
  const Shape shape{.batch_size = map[0],
                    .channels = map[1],
                    .height = static_cast<int>(map[2]),
                    .width = static_cast<int>(map[3]),
                    .rois = count,
                    .pooled_height = static_cast<int>(pooled_height),
                    .pooled_width = static_cast<int>(pooled_width)};
  return {.dtype = dtype,
          .shape = shape,
          .channels_last = channels_last,
          .rois = context.get_array(rois, "rois", {count, kRoiColumns}),
          .spatial_scale = spatial_scale,
          .inverse_pooled_size = {1.0 / shape.pooled_height, 1.0 / shape.pooled_width}};
}

const void* read_gradient(OpContext& context, const Params& params, const Tensor& grad_output) {
  const Shape& shape = params.shape;
  return context.read_tensor(grad_output, "grad_output",
                             {shape.rois, shape.channels, shape.pooled_height, shape.pooled_width},
                             get_dtype_code(params.dtype));
}

Tensor forward(const Tensor& features, const Tensor& rois, int64_t pooled_height,
               int64_t pooled_width, double spatial_scale) {
  OpContext context("prroi_forward", features);
  const Params params =
      make_params(context, features.sizes(), get_dtype(features), is_channels_last(features), rois,
                  pooled_height, pooled_width, spatial_scale);
  Tensor output =
      context.empty({params.shape.rois, params.shape.channels, pooled_height, pooled_width},
                    get_dtype_code(features));
  if (output.numel() == 0) return output;
  run_forward(params, context.contiguous_or_channels_last(features).const_data_ptr(),
              output.mutable_data_ptr(), context);
  return output;
}

// Takes the map's sizes in place of the map, so that training need not keep it.
Tensor backward_features(const Tensor& grad_output, const Tensor& rois, int64_t batch_size,
                         int64_t height, int64_t width, bool channels_last, double spatial_scale) {
  OpContext context("prroi_backward_features", grad_output);
  const std::array<int64_t, 4> map{batch_size, grad_output.size(1), height, width};
  const Params params = make_params(context, map, get_dtype(grad_output), channels_last, rois,
                                    grad_output.size(2), grad_output.size(3), spatial_scale);
  Tensor gradient =
      context.empty(map, get_dense_strides(map, channels_last), get_dtype_code(grad_output));
  if (gradient.numel() == 0) return gradient;
  run_backward_features(params, read_gradient(context, params, grad_output),
                        gradient.mutable_data_ptr(), context);
  return gradient;
}

Tensor backward_rois(const Tensor& grad_output, const Tensor& features, const Tensor& rois,
                     double spatial_scale) {
  OpContext context("prroi_backward_rois", features);
  const Params params =
      make_params(context, features.sizes(), get_dtype(features), is_channels_last(features), rois,
                  grad_output.size(2), grad_output.size(3), spatial_scale);
  Tensor gradient = context.empty(rois.sizes(), get_dtype_code(rois));
  if (gradient.numel() == 0) return gradient;
  run_backward_rois(params, context.contiguous_or_channels_last(features).const_data_ptr(),
                    read_gradient(context, params, grad_output),
                    {gradient.mutable_data_ptr(), params.rois.dtype}, context);
  return gradient;
}

}  // namespace

TRIOPS_IMPLEMENT(library) {
  library.impl("prroi_forward", TORCH_BOX(&forward));
  library.impl("prroi_backward_features", TORCH_BOX(&backward_features));
  library.impl("prroi_backward_rois", TORCH_BOX(&backward_rois));
}

}  // namespace triops::prroi
