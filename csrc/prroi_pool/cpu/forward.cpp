// The forward pass of precise RoI pooling on the CPU.
#include <algorithm>

#include "common/cpu/isa_dispatch.h"
#include "common/kernel_trace.h"
#include "prroi_pool/cpu/row_reader.h"
#include "prroi_pool/cpu/single_bin.h"
#include "prroi_pool/cpu/transposed_task.h"

namespace triops::prroi {

void run_forward(const Params& params, const void* features, void* output, Context& /*context*/) {
  dispatch_dtype(params.dtype, [&]<typename T>() {
    const Shape& shape = params.shape;
    const WeightTable<Acc<T>, 1> table(params);
    T* pooled = static_cast<T*>(output);
    for (int64_t roi = 0; roi < shape.rois; ++roi) {
      if (table[roi].region.area() > 0) continue;
      std::fill_n(pooled + params.pooled_offset(roi, 0), shape.channels * shape.bins(),
                  from_acc_type<T>(
                      table[roi].box.kind(shape) == Box::Kind::kInvalid ? quiet_nan<Acc<T>>() : 0));
    }
    const auto* map = static_cast<const T*>(features);
    constexpr CpuPass kPass = CpuPass::kForward;
    const Coverage coverage = compute_coverage(params.shape, table);
    const CpuKernel kernel = kernel_trace.record(select_cpu_kernel(params, coverage, kPass));
    if (kernel == CpuKernel::kSingleBin) return pool_planes(params, table, map, pooled);
    if (kernel == CpuKernel::kRows) {
      return pool_lines(params, table, plan_lines(params, coverage, kPass), map, pooled);
    }
    run_tasks<T>(params, group_for_reading(shape, table),
                 [&](auto& task, const Group& group, int64_t) TRIOPS_LAMBDA_INLINE {
                   task.read_map(map);
                   for (const int64_t roi : group.rois) task.pool(table, roi, pooled);
                 });
  });
}

}  // namespace triops::prroi
