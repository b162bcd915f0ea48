// Reduces the partial sums of a channel tile over threads and blocks, in a fixed order.
#pragma once

#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "inplace_abn/cuda/tile_iterators.cuh"

namespace triops::abn {

// The lanes that work on one channel.
struct ChannelLaneGroup {
  int index;
  int lane_rank;
  int size;

  TRIOPS_DEVICE explicit ChannelLaneGroup(int bits)
      : index(thread_index() >> bits),
        lane_rank(thread_index() - (index << bits)),
        size(1 << bits) {}
};

// Reduces the sums from store_partial_sums(), and stores each channel's slope and intercept in the
// tile's table. The caller must synchronize the block afterwards.
template <Pass kPass, typename T, TileIterator Iterator>
TRIOPS_DEVICE void reduce_across_blocks(const FusedArgs<T>& args, const ChannelTile& tile,
                                        const Iterator& iterator,
                                        const ReductionWorkspace<Acc<T>>& workspace) {
  using A = Acc<T>;
  constexpr int kCount = kSums<kPass>;
  constexpr bool kNhwc = Iterator::kChannels > 1;
  const FusedPlan& plan = args.plan;
  const bool use_two_stage_reduction = kNhwc && plan.use_two_stage_reduction;
  if (!kNhwc && warp_index() > 0) return;

  ChannelLaneGroup lane_group(kNhwc ? plan.log2_lanes_per_channel : 5);
  int channel = lane_group.index;
  Sums<A> sums{};
  if (channel < tile.channels) {
#pragma unroll 1
    for (int i = lane_group.lane_rank; i < iterator.partial_sums(); i += lane_group.size) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) sums.values[k] += iterator.partial_sum(channel, i, k);
    }
  }
  subwarp_all_reduce_sum<kCount>(sums.values, lane_group.size);

  if (plan.cooperative) {
    if (channel < tile.channels && lane_group.lane_rank == 0) {
      workspace.publish_partial_sum(
          workspace.partial_sum_slots(tile.first_channel + channel) + tile.block_rank, sums);
    }
    __syncwarp();
    if (use_two_stage_reduction) {
      lane_group = ChannelLaneGroup(plan.log2_lanes_per_owned_channel);
      channel = tile.block_rank + lane_group.index * plan.blocks_per_tile;
    }
    sums = workspace.template wait_and_reduce_partials<kCount, sizeof(A) == 4 ? kSlotsPerPoll : 2>(
        workspace.partial_sum_slots(tile.first_channel + channel), lane_group.lane_rank,
        channel < tile.channels ? plan.blocks_per_tile : 0, lane_group.size);
    subwarp_all_reduce_sum<kCount>(sums.values, lane_group.size);
  }

  Channel<A>* table = tile.table<A>();
  if (channel < tile.channels && lane_group.lane_rank == 0) {
    Channel<A> finalized = table[channel];
    finalize_statistics<kPass>(args.params, args.constants, tile.first_channel + channel, sums,
                               use_two_stage_reduction || tile.block_rank == 0, finalized);
    if (use_two_stage_reduction) {
      workspace.publish_partial_sum(workspace.coefficient_slot(tile.first_channel + channel),
                                    {{finalized.slope, finalized.intercept, 0}});
    }
    table[channel].slope = finalized.slope;
    table[channel].intercept = finalized.intercept;
  }
  if (!use_two_stage_reduction) return;
  __syncwarp();
  channel = thread_index();
  if (channel < tile.channels && args.blocks_per_tile.remainder(channel) != tile.block_rank) {
    sums = workspace.template wait_and_reduce_partials<2, 1>(
        workspace.coefficient_slot(tile.first_channel + channel), 0, 1, 1);
    table[channel].slope = sums.values[0];
    table[channel].intercept = sums.values[1];
  }
}

}  // namespace triops::abn
