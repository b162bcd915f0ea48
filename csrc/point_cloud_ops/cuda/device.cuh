// The primitives of point_cloud_ops/device.h on the GPU.
#pragma once

#include <bit>

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "point_cloud_ops/cuda/heuristics.h"
#include "point_cloud_ops/device.h"

namespace triops::point_cloud {

TRIOPS_DEVICE int64_t get_grid_thread_index() {
  return int64_t{blockIdx.x} * kBlockThreads + thread_index();
}

// Grid: a thread for each entry of each group. No shared memory and no synchronization.
template <typename Body>
__global__ void __launch_bounds__(kBlockThreads)
    for_each_entry_kernel(int64_t total, int count, const TRIOPS_GRID_CONSTANT Body body) {
  const int64_t index = get_grid_thread_index();
  if (index < total) body(index / count, static_cast<int>(index % count));
}

// Adds the values of each run of equal keys to the run's slot.
//
// Grid: a thread for each sorted entry. The thread of a run's first entry sums a short run alone,
//   and its block sums a longer one.
// Shared memory: static; for each warp, the start of a long run and a partial sum.
// Synchronization: block barriers, two for each long run.
// Preconditions: `sorted` is from SlotKey, with `key_bits`.
template <typename Source, typename A>
__global__ void __launch_bounds__(kBlockThreads)
    sum_sorted_runs_kernel(int64_t total, int slot_count, int key_bits, SortedEntries sorted,
                           const TRIOPS_GRID_CONSTANT Source source, A* output) {
  constexpr int kWidth = Source::kWidth;
  constexpr int kWarps = kBlockThreads / kWarpSize;
  // A longer run has at most one start in a warp.
  constexpr int kMaxShortRun = kWarpSize;
  __shared__ int64_t long_run_starts[kWarps];
  __shared__ double warp_sums[kWarps][kWidth];
  const auto get_slot = [&](uint64_t key) {
    return static_cast<int>(key & ((1ULL << key_bits) - 1));
  };
  const auto accumulate = [&](uint64_t key, int64_t first, int step, double* sums) {
    for (int64_t i = first; i < total && sorted.keys[i] == key; i += step) {
      A values[kWidth];
      source.get_values(static_cast<int64_t>(key >> key_bits), sorted.entries[i], values);
      for (int k = 0; k < kWidth; ++k) sums[k] += values[k];
    }
  };
  const auto get_output = [&](uint64_t key) {
    return output + ((key >> key_bits) * slot_count + get_slot(key)) * kWidth;
  };

  if (lane_index() == 0) long_run_starts[warp_index()] = -1;
  __syncwarp();
  if (const int64_t index = get_grid_thread_index(); index < total) {
    const uint64_t key = sorted.keys[index];
    if (get_slot(key) < slot_count && (index == 0 || sorted.keys[index - 1] != key)) {
      if (index + kMaxShortRun < total && sorted.keys[index + kMaxShortRun] == key) {
        long_run_starts[warp_index()] = index;
      } else {
        double sums[kWidth] = {};
        accumulate(key, index, 1, sums);
        for (int k = 0; k < kWidth; ++k) get_output(key)[k] += static_cast<A>(sums[k]);
      }
    }
  }
  __syncthreads();
  for (const int64_t start : long_run_starts) {
    if (start < 0) continue;
    const uint64_t key = sorted.keys[start];
    double sums[kWidth] = {};
    accumulate(key, start + thread_index(), kBlockThreads, sums);
    for (int k = 0; k < kWidth; ++k) {
      const double sum = warp_all_reduce_sum(sums[k]);
      if (lane_index() == 0) warp_sums[warp_index()][k] = sum;
    }
    __syncthreads();
    if (thread_index() < kWidth) {
      double sum = 0;
      for (const auto& partial_sums : warp_sums) sum += partial_sums[thread_index()];
      get_output(key)[thread_index()] += static_cast<A>(sum);
    }
    __syncthreads();
  }
}

// A stable sort by the low `key_bits` bits.
SortedEntries sort_pairs(SortedEntries unsorted, int count, int key_bits, Context& context);

template <typename GetKey>
struct WriteKeys {
  GetKey get_key;
  int count;
  int key_bits;
  uint64_t* keys;
  int32_t* entries;

  TRIOPS_DEVICE void operator()(int64_t group, int entry) const {
    keys[group * count + entry] = static_cast<uint64_t>(group) << key_bits | get_key(group, entry);
    entries[group * count + entry] = entry;
  }
};

struct CudaDevice {
  Context& context;

  template <typename Body>
  void for_each(int64_t group_count, int count, const Body& body) const {
    const int64_t total = group_count * count;
    launch<for_each_entry_kernel<Body>>(context, {ceil_div(total, kBlockThreads), kBlockThreads},
                                        total, count, body);
  }

  template <typename A>
  void fill_zero(A* values, int64_t count) const {
    if (count == 0) return;
    fill_zero_async(values, count * sizeof(A), context);
  }

  template <typename GetKey>
  SortedEntries sort(int64_t group_count, int count, int key_bits, const GetKey& get_key) const {
    const int total = checked_int32_cast(group_count * count);
    if (total == 0) return {};
    auto* keys = context.allocate<uint64_t>(total);
    auto* entries = context.allocate<int32_t>(total);
    for_each(group_count, count, WriteKeys<GetKey>{get_key, count, key_bits, keys, entries});
    const int group_bits = std::bit_width(static_cast<uint64_t>(group_count - 1));
    return sort_pairs({keys, entries}, total, key_bits + group_bits, context);
  }

  template <typename Source, typename A>
  void scatter_add(int64_t group_count, int count, int slot_count, const Source& source,
                   A* output) const {
    if (slot_count == 0) return;
    const int64_t total = group_count * count;
    const int key_bits = std::bit_width(static_cast<unsigned>(slot_count));
    const SortedEntries sorted =
        sort(group_count, count, key_bits, SlotKey<Source>{source, slot_count});
    launch<sum_sorted_runs_kernel<Source, A>>(context,
                                              {ceil_div(total, kBlockThreads), kBlockThreads},
                                              total, slot_count, key_bits, sorted, source, output);
  }
};

}  // namespace triops::point_cloud
