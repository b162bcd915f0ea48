// Finds, for each image, the range of rows of `rois` that contains its RoIs.
//
// Grid: one thread for each RoI.
// Block: the first and last lane of each run of one image update that image's range.
// Shared memory: none.
// Synchronization: integer atomicMax, whose result doesn't depend on the order.
// Preconditions: roi_ranges is zeroed, and there is at least one RoI.
#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/tuning.h"
#include "prroi_pool/cuda/roi_search.cuh"

namespace triops::prroi {
namespace {

// RoIs that have no image count as the first image's.
__global__ void find_roi_ranges_kernel(const TRIOPS_GRID_CONSTANT Params params,
                                       Range* roi_ranges) {
  const auto rois = static_cast<int>(params.shape.rois);
  const int roi = static_cast<int>(blockIdx.x) * block_threads() + thread_index();
  const Box box = Box::read(params, min(roi, rois - 1));
  const int image = box.in_batch(params.shape) ? static_cast<int>(box.image()) : 0;
  const bool starts = __shfl_sync(kFullWarp, image, lane_index() - 1) != image || lane_index() == 0;
  const bool ends =
      __shfl_sync(kFullWarp, image, lane_index() + 1) != image || lane_index() == kWarpSize - 1;
  if (starts && roi < rois) atomicMax(&roi_ranges[image].begin, rois - roi);
  if (ends) atomicMax(&roi_ranges[image].end, min(roi + 1, rois));
}

}  // namespace

const Range* find_roi_ranges(const Params& params, int64_t searches, Context& context) {
  const Shape& shape = params.shape;
  constexpr int64_t kMaxImagesToScan = 4;
  constexpr int64_t kMaxRoisToScan = 4096;
  constexpr int64_t kMaxScannedRois = 1 << 22;  // Over all blocks.
  const bool is_profitable =
      shape.batch_size > kMaxImagesToScan &&
      (shape.rois > kMaxRoisToScan || searches * shape.rois > kMaxScannedRois);
  if (shape.rois == 0 || !get_override_or(TuningParam::prroi_roi_ranges, is_profitable))
    return nullptr;
  auto* roi_ranges = context.allocate<Range>(shape.batch_size);
  fill_zero_async(roi_ranges, shape.batch_size * sizeof(Range), context);
  launch<find_roi_ranges_kernel>(context, {ceil_div(shape.rois, kMaxThreads), kMaxThreads}, params,
                                 roi_ranges);
  return roi_ranges;
}

}  // namespace triops::prroi
