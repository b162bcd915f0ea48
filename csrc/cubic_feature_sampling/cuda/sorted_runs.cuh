// How a warp reads runs of sorted items, which lie in many segments, as one list.
#pragma once

#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "cubic_feature_sampling/cuda/sort.cuh"

namespace triops::cubic {

// Some of a segment's sorted items.
struct Run {
  int begin;
  int length;
};

struct SortedItem {
  int run;
  int word;

  TRIOPS_DEVICE int index_in_segment() const { return word & (kSegment - 1); }

  // For a key that is a little less than `first`, this is large.
  TRIOPS_DEVICE int key_from(int first) const {
    return static_cast<int>(
        (static_cast<unsigned>(word) - (static_cast<unsigned>(first) << kSegmentBits)) >>
        kSegmentBits);
  }
};

// Calls body(item, exists) in all lanes, for each batch of this warp's split of the items of runs
// [begin, end). run_at(run) is empty past the end, and get_segment_keys(run) is the run's segment.
template <typename RunAt, typename WordsOf, typename Body>
TRIOPS_DEVICE void for_each_item(int begin, int end, int split_index, int split_count,
                                 const RunAt& run_at, const WordsOf& get_segment_keys,
                                 const Body& body) {
  // The warps divide whole groups of 32 runs where there are enough, or else batches.
  const int stride = kWarpSize * split_count;
  const bool by_group = end - begin >= stride;
#pragma unroll 1
  for (int group = begin + (by_group ? split_index * kWarpSize : 0); group < end;
       group += by_group ? stride : kWarpSize) {
    const Run run = run_at(group + lane_index());
    const int through = cg::inclusive_scan(get_warp(), run.length);
    const int total = __shfl_sync(kFullWarp, through, kWarpSize - 1);
    const auto fetch = [&](int first) {
      const int position = min(first + lane_index(), total - 1);
      int source_lane = 0;
#pragma unroll
      for (int step = kWarpSize / 2; step > 0; step /= 2) {
        if (__shfl_sync(kFullWarp, through, source_lane + step - 1) <= position)
          source_lane += step;
      }
      const int index_in_segment =
          position + __shfl_sync(kFullWarp, run.begin + run.length - through, source_lane);
      return SortedItem{group + source_lane,
                        get_segment_keys(group + source_lane)[index_in_segment]};
    };

    // The next batch's words are prefetched while this batch's rows load.
    const int step = by_group ? kWarpSize : stride;
    SortedItem next{};
#pragma unroll 1
    for (int first = (by_group ? 0 : split_index * kWarpSize) - step; first < total;
         first += step) {
      const SortedItem item = next;
      if (first + step < total) next = fetch(first + step);
      if (first >= 0) body(item, first + lane_index() < total);
    }
  }
}

}  // namespace triops::cubic
