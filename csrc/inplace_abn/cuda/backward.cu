// The backward pass of activated batch norm on the GPU.
#include "common/cuda/launch.cuh"
#include "inplace_abn/cuda/dispatch.cuh"

namespace triops::abn {

void run_backward(const Params& params, Context& context) {
  const Kernel kernel = select_backward_kernel(params, get_device_limits(context));
  dispatch_backward(params, [&]<typename T, Pass kPass>() {
    launch_selected_kernel<T, kPass>(kernel, params, context);
  });
}

}  // namespace triops::abn
