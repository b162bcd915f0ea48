// How a block finds its RoIs, which come in any order.
#pragma once

#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "prroi_pool/cuda/launch_plans.h"

namespace triops::prroi {

// For each image, the range of rows that holds its RoIs, or null. Without it each of the `searches`
// goes through all rows, which for many images with many RoIs would take longer than the pooling.
const Range* find_roi_ranges(const Params& params, int64_t searches, Context& context);

// The RoIs that a block must test: those listed, or else `count` from `first` on.
struct Candidates {
  const int* listed;
  int first;
  int count;

  TRIOPS_DEVICE int operator[](int position) const {
    return listed != nullptr ? listed[position] : first + position;
  }
};

TRIOPS_DEVICE Range get_roi_range(const Params& params, const Range* roi_ranges, int image) {
  if (roi_ranges == nullptr) return {0, static_cast<int>(params.shape.rois)};
  // The start is stored as its distance from the last row, so that zeros are an empty range.
  const Range rows = roi_ranges[image];
  return {min(static_cast<int>(params.shape.rois) - rows.begin, rows.end), rows.end};
}

// Lists, in a fixed order, the RoIs in `rows` for which is_candidate(box) is true. It returns all
// of `rows` if they are at most `min_rois_to_list`, or if the list would overflow.
template <typename Predicate>
TRIOPS_DEVICE Candidates find_rois(const Params& params, Range rows, int min_rois_to_list,
                                   const Predicate& is_candidate) {
  constexpr int kLoadsInFlight = 4;
  __shared__ int listed[kMaxListed];
  const int rois = rows.end;
  const Candidates all{nullptr, rows.begin, rows.size()};
  if (rows.size() <= min_rois_to_list) return all;

  int total = 0;
#pragma unroll 1
  for (int first = rows.begin + thread_index(); first - thread_index() < rois;
       first += 32 * block_threads()) {
    unsigned found = 0;  // A bit for each of this thread's RoIs.
    params.rois.visit([&](const auto* table) {
#pragma unroll 1
      for (int bit = 0; bit < 32 && first + bit * block_threads() < rois; bit += kLoadsInFlight) {
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          const int roi = first + (bit + i) * block_threads();
          const auto* row = table + int64_t{min(roi, rois - 1)} * kRoiColumns;
          const bool hit = is_candidate(Box::from_row(row, params.spatial_scale));
          found |= static_cast<unsigned>(hit && roi < rois) << (bit + i);
        }
      }
    });
    const PrefixSum sum = block_prefix_sum<kMaxThreads>(__popc(found));
    int position = total + sum.before;
    total += warp_broadcast(sum.total);
    if (total > kMaxListed) return all;
    for (; found != 0; found &= found - 1) {
      listed[position++] = first + (__ffs(static_cast<int>(found)) - 1) * block_threads();
    }
    __syncthreads();
  }
  return {listed, 0, total};
}

}  // namespace triops::prroi
