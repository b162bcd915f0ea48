// How a warp finds and iterates over the sorted rows of one tile of vertices.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "cubic_feature_sampling/cuda/sorted_runs.cuh"

namespace triops::cubic {

constexpr int kTile = 1 << kTileBits;

// The rows that a warp is working on. Those that pad the batch have vertex kTile.
struct alignas(kVectorBytes) RowBatch {
  int64_t bytes[kWarpSize];  // From the tensor's start.
  int vertices[kWarpSize];
};

// The arguments that the tile kernels share.
struct TileArgs : TilePlan {
  Locator locator;
  const int32_t* sorted_keys;

  TileArgs(const Locator& locator, const int32_t* sorted_keys, const TilePlan& plan)
      : TilePlan(plan), locator(locator), sorted_keys(sorted_keys) {}

  LaunchShape grid() const { return {all_blocks, warps * kWarpSize, shared_bytes}; }

  TRIOPS_DEVICE const uint16_t* get_bin_starts(int cloud, int segment) const {
    return sort_layout.get_bin_starts(sorted_keys, cloud, segment);
  }
};

// A warp's task: a tile, a chunk of channels, and a split of the tile's rows.
class TileTask {
 public:
  // The task is shared by `split_count` warps, of which this is number `split_index`.
  TRIOPS_DEVICE TileTask(const TileArgs& args, int cloud, int task, int split_index,
                         int split_count)
      : split_index(split_index), split_count(split_count), cloud(cloud), args_(args) {
    const Shape& shape = args.locator.params().shape;
    tile = args.chunks.quotient(task);
    first_channel = args.chunks.remainder(task) * args.chunk_channels;
    channels = min(static_cast<int>(shape.channels) - first_channel, args.chunk_channels);
  }

  TRIOPS_DEVICE int vertices() const {
    return min(args_.locator.params().shape.vertices() - tile * kTile, kTile);
  }

  // The rows in the tile's bin, in the sampled segments.
  TRIOPS_DEVICE int sample_rows() const { return warp_all_reduce_sum(run_in(lane_index()).length); }

  // Calls consume(count) for each batch of up to 32 rows, which it finds in `batch`.
  template <typename T, typename Consume>
  TRIOPS_DEVICE void for_each_batch(RowBatch& batch, const Consume& consume) const {
    const int first_vertex = in_grid() ? tile * kTile : 0;
    const auto take = [&](const SortedItem& row, bool exists) {
      const int vertex = row.key_from(first_vertex);
      const bool is_in_tile = exists && vertex < kTile;
      const unsigned ballot = __ballot_sync(kFullWarp, is_in_tile);
      if (ballot == 0) return;

      const int slot =
          is_in_tile ? count_lower_lanes(ballot) : __popc(ballot) + count_lower_lanes(~ballot);
      const int index = row.run * kSegment + row.index_in_segment();
      __syncwarp();
      batch.bytes[slot] = args_.locator.row_offset(cloud, index) * int64_t{sizeof(T)};
      batch.vertices[slot] = is_in_tile ? vertex : kTile;
      __syncwarp();
      consume(__popc(ballot));
    };
    for_each_item(
        first_segment(), end_segment(), split_index, split_count,
        [&](int segment) { return run_in(segment); },
        [&](int segment) {
          return args_.sort_layout.get_segment_keys(args_.sorted_keys, cloud, segment);
        },
        take);
  }

  int split_index;
  int split_count;
  bool exists = true;
  bool empty = false;  // Known to have no row.
  int cloud;
  int tile;
  int first_channel;
  int channels;

 private:
  TRIOPS_DEVICE bool in_grid() const { return tile < args_.sort_layout.tiles; }

  TRIOPS_DEVICE int bin() const {
    return in_grid() ? tile >> (args_.sort_layout.bin_bits - kTileBits) : args_.sort_layout.bins;
  }

  TRIOPS_DEVICE int first_segment() const { return in_grid() ? 0 : tile - args_.sort_layout.tiles; }

  TRIOPS_DEVICE int end_segment() const {
    return in_grid() ? args_.sort_layout.segments : first_segment() + 1;
  }

  TRIOPS_DEVICE Run run_in(int segment) const {
    if (segment >= end_segment()) return {0, 0};
    const uint16_t* starts = args_.get_bin_starts(cloud, segment) + bin();
    return {starts[0], starts[1] - starts[0]};
  }

  const TileArgs& args_;
};

}  // namespace triops::cubic
