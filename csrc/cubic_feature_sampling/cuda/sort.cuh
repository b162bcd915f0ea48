// Sorts one segment of items by the bin of their keys, with one block: rows by vertex, or points by
// cell. It is a counting sort with separate counts for each warp, so the order, and with it the
// order of the gradient's sums, is deterministic.
//
// A sorted word has the item's index in its segment in the low bits, and what fits of its key above
// them. In the last bin, the key is 0 for a row outside the grid and 1 for NaN.
#pragma once

#include <cub/block/block_scan.cuh>
#include <cub/util_ptx.cuh>

#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "cubic_feature_sampling/cuda/tile_plan.h"
#include "cubic_feature_sampling/math.h"

namespace triops::cubic {

constexpr int kSortThreads = 256;
constexpr int kSortedByThread = kSegment / kSortThreads;

struct SortArgs {
  SortLayout sort_layout;
  FastDivmod segments;
  int blocks;
  int32_t* sorted_keys;
  int32_t* indexes;  // If not null, it receives each row's vertex.

  SortArgs(const SortLayout& sort_layout, int64_t batch_size, int32_t* sorted_keys,
           int32_t* indexes)
      : sort_layout(sort_layout),
        segments(max(sort_layout.segments, 1)),
        blocks(sorted_keys == nullptr ? 0 : checked_int32_cast(batch_size * sort_layout.segments)),
        sorted_keys(sorted_keys),
        indexes(indexes) {}

  SortArgs(const Shape& shape, int32_t* sorted_keys, int32_t* indexes)
      : SortArgs(plan_sort_layout(shape), shape.batch_size, sorted_keys, indexes) {}
};

void sort_rows(const Locator& locator, const SortArgs& sort, Context& context);

// It also clears a counter for the launch that follows, which saves a memset.
void sort_points(const Locator& locator, const SortArgs& sort, int* counter, Context& context);

// The lanes whose value has the same low bits as this lane's.
TRIOPS_DEVICE unsigned match_lanes(int value, int bits) {
  static_assert(kMatchedBits == 11);
  unsigned lanes = cub::MatchAny<5>(value);
  if (bits > 5) lanes &= cub::MatchAny<3>(value >> 5);
  if (bits > 8) lanes &= cub::MatchAny<3>(value >> 8);
  return lanes;
}

// find_keys(cloud, first, keys) gives those of kSortedByThread items that are kStep apart: 1 or
// kSortThreads. A negative one is no key.
template <int kStep, typename FindKeys>
TRIOPS_DEVICE void sort_items(const SortArgs& sort, int block, int items,
                              const FindKeys& find_keys) {
  constexpr int kItems = kSortedByThread;
  constexpr int kWarps = kSortThreads / kWarpSize;
  constexpr int kBinsPerThread = ceil_div(kMaxBins + 2, kSortThreads);
  using Counts = Vec128<uint16_t>;  // One for each warp.
  static_assert(Counts::kSize == kWarps && kMaxBins + 1 < 1 << kMatchedBits);
  __shared__ Counts counts[kBinsPerThread * kSortThreads];
  __shared__ int32_t sorted[kSegment];
  using BlockScan = cub::BlockScan<int, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ BlockScan::TempStorage scan_storage;

  const SortLayout& sort_layout = sort.sort_layout;
  const int index_in_segment = thread_index() * (kStep == 1 ? kItems : 1);
  const int first = sort.segments.remainder(block) * kSegment + index_in_segment;
  const int bins_per_thread = ceil_div(sort_layout.bins + 2, kSortThreads);
  for (int i = 0; i < bins_per_thread; ++i)
    store_vector(&counts[i * kSortThreads + thread_index()], Counts{});
  int keys[kItems] = {};
  if (first < items) find_keys(sort.segments.quotient(block), first, keys);
  __syncthreads();

  int bins[kItems];
  int ranks[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    bins[i] = first >= items ? sort_layout.bins + 1
                             : (keys[i] < 0 ? sort_layout.bins : keys[i] >> sort_layout.bin_bits);
  }
  // The rank of the first of the items `taken` by this lane in its bin, among those of its warp.
  const auto take_ranks = [&](int bin, int taken) {
    const unsigned lanes = match_lanes(bin, 32 - __clz(sort_layout.bins + 1));
    uint16_t& count = counts[bin].values[warp_index()];
    const int rank = count + count_lower_lanes(lanes) * taken;
    __syncwarp();
    if (lanes >> lane_index() == 1) count = rank + taken;
    __syncwarp();
    return rank;
  };
#pragma unroll
  for (int i = 0; i < kItems; i += 2) {
    // Neighbors along z mostly share a bin. Kept together, they are also one run in memory.
    const bool paired = __ballot_sync(kFullWarp, bins[i] != bins[i + 1]) == 0;
    ranks[i] = take_ranks(bins[i], paired ? 2 : 1);
    ranks[i + 1] = paired ? ranks[i] + 1 : take_ranks(bins[i + 1], 1);
  }
  __syncthreads();

  // Each count becomes the position of its first item.
  Counts own[kBinsPerThread];
  int total = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (i >= bins_per_thread) break;
    auto pairs = load_vector<uint32_t>(&counts[thread_index() * bins_per_thread + i]);
#pragma unroll
    for (uint32_t& pair : pairs.values) {
      const uint32_t both = pair * 0x10001U >> 16U;
      pair = (pair << 16U) + total * 0x10001U;
      total += static_cast<int>(both);
    }
    own[i] = bit_cast<Counts>(pairs);
  }
  int before = 0;
  BlockScan(scan_storage).ExclusiveSum(total, before);
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (i >= bins_per_thread) break;
    auto pairs = bit_cast<Vec128<uint32_t>>(own[i]);
#pragma unroll
    for (uint32_t& pair : pairs.values) pair += before * 0x10001U;
    store_vector(&counts[thread_index() * bins_per_thread + i], pairs);
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const auto key = static_cast<unsigned>(keys[i] < 0 ? kOutside - keys[i] : keys[i]);
    sorted[counts[bins[i]].values[warp_index()] + ranks[i]] =
        static_cast<int32_t>(key << kSegmentBits | (index_in_segment + i * kStep));
  }
  int32_t* sorted_keys = sort.sorted_keys + int64_t{block} * sort_layout.segment_words();
#pragma unroll 1
  for (int bin = thread_index(); bin < sort_layout.bins + 2; bin += kSortThreads) {
    reinterpret_cast<uint16_t*>(sorted_keys + kSegment)[bin] = counts[bin].values[0];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSegment; i += kSortThreads)
    sorted_keys[i + thread_index()] = sorted[i + thread_index()];
}

TRIOPS_DEVICE void sort_segment(const Locator& locator, const SortArgs& sort, int block) {
  static_assert(kSortedByThread == 8);  // Divides any number of neighbors.
  const int rows = locator.params().shape.rows();
  sort_items<1>(sort, block, rows, [&](int cloud, int first, int* vertices) {
    locator.vertices<kSortedByThread>(cloud, first, vertices);
    if (sort.indexes == nullptr) return;
    int32_t* indexes = sort.indexes + int64_t{cloud} * rows + first;
#pragma unroll
    for (int i = 0; i < kSortedByThread; i += Vec128<int32_t>::kSize) {
      Vec128<int32_t> vector;
#pragma unroll
      for (int k = 0; k < Vec128<int32_t>::kSize; ++k)
        vector.values[k] = max(vertices[i + k], kOutside);
      store_vector(indexes + i, vector);
    }
  });
}

}  // namespace triops::cubic
