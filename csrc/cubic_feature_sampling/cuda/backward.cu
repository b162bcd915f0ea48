// The backward pass of cubic feature sampling on the GPU.
#include "common/kernel_trace.h"
#include "cubic_feature_sampling/cuda/backward_slabs_kernel.cuh"
#include "cubic_feature_sampling/cuda/backward_tiles_kernel.cuh"
#include "cubic_feature_sampling/cuda/heuristics.h"

namespace triops::cubic {

void run_backward(const Params& params, const void* grad_rows, void* grad_grid,
                  const int32_t* sorted_keys, Context& context) {
  const BackwardKernel kernel = kernel_trace.record(select_backward_kernel(params));
  if (kernel == BackwardKernel::kSlabs)
    return launch_backward_slabs_kernel(params, grad_rows, grad_grid, context);
  const Locator locator(params);
  if (sorted_keys == nullptr) {
    const int64_t count = params.shape.batch_size * plan_sort_layout(params.shape).cloud_words();
    const SortArgs sort(params.shape, context.allocate<int32_t>(count), nullptr);
    sort_rows(locator, sort, context);
    sorted_keys = sort.sorted_keys;
  }
  dispatch_dtype(params.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      if (plan_pack(params, grad_rows) == 2)
        return launch_backward_tiles_kernel<T, 2>(locator, sorted_keys, grad_rows, grad_grid,
                                                  context);
    }
    launch_backward_tiles_kernel<T, 1>(locator, sorted_keys, grad_rows, grad_grid, context);
  });
}

}  // namespace triops::cubic
