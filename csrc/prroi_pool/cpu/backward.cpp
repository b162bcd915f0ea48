// The backward passes of precise RoI pooling on the CPU.
#include "common/cpu/isa_dispatch.h"
#include "common/kernel_trace.h"
#include "prroi_pool/cpu/row_reader.h"
#include "prroi_pool/cpu/row_writer.h"
#include "prroi_pool/cpu/single_bin.h"
#include "prroi_pool/cpu/transposed_task.h"

namespace triops::prroi {

void run_backward_features(const Params& params, const void* grad_output, void* grad_features,
                           Context& /*context*/) {
  dispatch_dtype(params.dtype, [&]<typename T>() {
    const WeightTable<Acc<T>, 1> table(params);
    const std::vector<Group> groups = group_by_image(params.shape, table);
    const auto* grads = static_cast<const T*>(grad_output);
    T* result = static_cast<T*>(grad_features);
    constexpr CpuPass kPass = CpuPass::kBackwardFeatures;
    const Coverage coverage = compute_coverage(params.shape, table);
    const CpuKernel kernel = kernel_trace.record(select_cpu_kernel(params, coverage, kPass));
    if (kernel == CpuKernel::kSingleBin) {
      return scatter_planes(params, table, groups, grads, result);
    }
    if (kernel == CpuKernel::kRows) {
      return scatter_lines(params, table, plan_lines(params, coverage, kPass), groups, grads,
                           result);
    }
    run_tasks<T>(params, groups, [&](auto& task, const Group& group, int64_t) TRIOPS_LAMBDA_INLINE {
      task.clear_map();
      for (const int64_t roi : group.rois) task.scatter(table, roi, grads);
      task.write_map(result);
    });
  });
}

void run_backward_rois(const Params& params, const void* features, const void* grad_output,
                       const TypeErasedArray& grad_rois, Context& /*context*/) {
  const Shape& shape = params.shape;
  std::vector<double> partials;  // (RoIs, parts, kRoiColumns)
  dispatch_dtype(params.dtype, [&]<typename T>() {
    const auto* map = static_cast<const T*>(features);
    const auto* grads = static_cast<const T*>(grad_output);
    const WeightTable<Acc<T>, kWeightAndDerivatives> table(params);
    constexpr CpuPass kPass = CpuPass::kBackwardRois;
    const Coverage coverage = compute_coverage(params.shape, table);
    const CpuKernel kernel = kernel_trace.record(select_cpu_kernel(params, coverage, kPass));
    if (kernel == CpuKernel::kRows) {
      partials = compute_roi_gradient_lines(params, table, plan_lines(params, coverage, kPass), map,
                                            grads);
      return;
    }
    const int64_t chunks = chunk_count(shape);
    partials.resize(shape.rois * chunks * kRoiColumns);
    run_tasks<T>(params, group_for_reading(shape, table),
                 [&](auto& task, const Group& group, int64_t chunk) TRIOPS_LAMBDA_INLINE {
                   task.read_map(map);
                   for (const int64_t roi : group.rois) {
                     task.accumulate_roi_gradient(
                         table, roi, grads, &partials[(roi * chunks + chunk) * kRoiColumns + 1]);
                   }
                 });
  });
  const int64_t parts = static_cast<int64_t>(partials.size()) / shape.rois / kRoiColumns;
  parallel_ranges(shape.rois, 2 * (parts + 1) * kRoiColumns, [&](int64_t begin, int64_t end) {
    for (int64_t roi = begin; roi < end; ++roi) {
      double sums[kRoiColumns] = {};
      for (int64_t part = roi * parts; part < (roi + 1) * parts; ++part) {
        for (int i = 0; i < kRoiColumns; ++i) sums[i] += partials[part * kRoiColumns + i];
      }
      for (int i = 0; i < kRoiColumns; ++i)
        grad_rois.store(roi * kRoiColumns + i, sums[i] * params.spatial_scale);
    }
  });
}

}  // namespace triops::prroi
