// The forward pass of activated batch norm on the GPU.
#include "common/cuda/launch.cuh"
#include "inplace_abn/cuda/dispatch.cuh"

namespace triops::abn {

int64_t get_relu_mask_bytes(const Shape& shape, Dtype dtype) {
  return ReluMaskLayout::get_bytes(shape, dtype);
}

void run_forward(const Params& params, Context& context) {
  const Kernel kernel = select_forward_kernel(params, get_device_limits(context));
  dispatch_dtype(params.dtype, [&]<typename T>() {
    launch_selected_kernel<T, Pass::kForward>(kernel, params, context);
  });
}

}  // namespace triops::abn
