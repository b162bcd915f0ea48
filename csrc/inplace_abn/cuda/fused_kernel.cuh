// Activated batch norm in one launch: it loads a channel tile into shared memory, reduces it, and
// writes the result from there. It serves forward and both backward passes.
//
// Grid: `block_group_count` groups of `blocks_per_tile` blocks. Group g processes channel tiles g,
//   g + block_group_count, ...
// Block: each thread moves one 16-byte vector per step, at the positions that NchwIterator or
//   NhwcIterator gives. A Residual's tensors are prefetched into L2 and read from there.
// Shared memory: two tables of Channel (this tile's and the next), the warps' partial sums (NCHW
//   only), and SmemPipeline's ring buffer.
// Synchronization: block barriers around each reduction. With blocks_per_tile > 1, the blocks of a
//   group wait for each other through ReductionWorkspace, and the launch is cooperative.
// Preconditions: params.reduces(), and a plan from FusedPlanner for this device.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/fast_divmod.h"
#include "inplace_abn/cuda/cross_block_reduce.cuh"
#include "inplace_abn/cuda/smem_pipeline.cuh"

namespace triops::abn {

template <typename T, bool kNhwc>
using IteratorFor = std::conditional_t<kNhwc, NhwcIterator<T>, NchwIterator<T>>;

TRIOPS_DEVICE void sleep_cycles(int cycles) {
  for (const auto end = clock64() + cycles; clock64() < end;) {
#if __CUDA_ARCH__ >= 700
    __nanosleep(100);
#endif
  }
}

template <typename T, Pass kPass, bool kNhwc>
__global__ void __launch_bounds__(kMaxThreads,
                                  get_fused_threads_per_sm(kNhwc, sizeof(T)) / kMaxThreads)
    abn_fused_kernel(const TRIOPS_GRID_CONSTANT FusedArgs<T> args) {
  using A = Acc<T>;
  const Params& params = args.params;
  const FusedPlan& plan = args.plan;
  const int block = static_cast<int>(blockIdx.x);
  const int block_group = args.blocks_per_tile.quotient(block);
  ReductionWorkspace<A> workspace(args.workspace, plan.blocks_per_tile);
  if (plan.cooperative) workspace.reset_slots(params.shape.channels);
  if (plan.stagger > 0 && block < plan.resident_blocks) {
    // Blocks are assumed to be assigned to SMs round-robin. A block group starts together.
    sleep_cycles(plan.stagger * ((block_group * plan.blocks_per_tile + plan.blocks_per_tile / 2) /
                                 plan.multiprocessors));
  }

  // The last threads load the channels, while the first run the cross-block reduction.
  const auto fill_table = [&](const ChannelTile& tile, const auto& overlapped_work) {
    const int channel = block_threads() - 1 - thread_index();
    ChannelInputs<T, kPass> inputs;
    if (channel < tile.channels) {
      inputs.load_samples(params, args.constants, tile.first_channel + channel);
      inputs.load(params, tile.first_channel + channel);
    }
    overlapped_work();
    if (channel < tile.channels) tile.table<A>()[channel] = inputs.decode(params);
    __syncthreads();
  };
  using Iterator = IteratorFor<T, kNhwc>;
  using Pipeline = SmemPipeline<T, kPass, Iterator>;
  ChannelTile tile = args.tile(block_group, block - block_group * plan.blocks_per_tile);
  fill_table(tile, [&] { Pipeline(args, Iterator(args, tile)).start_loads(); });

#pragma unroll 1
  for (int64_t index = block_group; index < plan.tile_count; index += plan.block_group_count) {
    const Iterator iterator(args, tile);
    const Pipeline pipeline(args, iterator);
    Sums<A> sums[Iterator::kChannels] = {};
    pipeline.reduce(sums);

    // After the last tile, next_tile has no channels.
    const ChannelTile next_tile = args.tile(index + plan.block_group_count, tile.block_rank,
                                            plan.sums_offset / 2 - tile.table_offset);
    const auto next = [&] { return Iterator(args, next_tile); };
    const bool has_next_tile = next_tile.channels > 0;
    iterator.template store_partial_sums<kSums<kPass>>(sums);
    if (plan.cooperative && index == block_group) workspace.wait_for_reset();
    fill_table(next_tile, [&] { reduce_across_blocks<kPass>(args, tile, iterator, workspace); });
    iterator.template restore_ring<kSums<kPass>>(sums);

    const bool prefetch_next_tile = has_next_tile && plan.fits_in_smem && params.result != nullptr;
    if (params.result != nullptr) pipeline.apply(next, prefetch_next_tile);
    if (has_next_tile && !prefetch_next_tile) Pipeline(args, next()).start_loads();
    tile = next_tile;
  }
  if (block == 0 && thread_index() == 0) count_batch(params);
}

template <typename T, Pass kPass, bool kNhwc>
void launch_fused_kernel(const Params& params, Context& context) {
  using A = Acc<T>;
  const Shape& shape = params.shape;
  const FusedPlan plan = FusedPlanner(shape, params.dtype, kInputs<kPass>, params.is_aligned(),
                                      get_device_limits(context))
                             .plan();
  const int64_t slot_count =
      ReductionWorkspace<A>::get_slot_count(shape.channels, plan.blocks_per_tile);
  const Params result_params = params.get_result_params();
  const FusedArgs<T> arguments{
      .params = params,
      .plan = plan,
      .constants = ReductionConstants(shape),
      .activation_params = ActivationParams<A>(params),
      .result_activation_params = ActivationParams<A>(result_params),
      .result_grad_output = result_params.grad_output,
      .mask_layout = ReluMaskLayout(shape, params.dtype),
      .width = make_clamped_divmod(plan.width),
      .inner = make_clamped_divmod(shape.inner),
      .scalar_tail_count = make_clamped_divmod(plan.scalar_tail_count),
      .blocks_per_tile = FastDivmod(plan.blocks_per_tile),
      .stride = FastDivmod(int64_t{plan.blocks_per_tile} *
                           (plan.is_nhwc ? plan.lines_per_step : plan.threads)),
      .stage = FastDivmod(plan.stage),
      .channels_per_tile = FastDivmod(plan.channels_per_tile),
      .workspace = plan.cooperative ? context.allocate<PartialSumSlot<A>>(slot_count) : nullptr};
  const LaunchShape grid{.blocks = plan.block_group_count * plan.blocks_per_tile,
                         .threads = plan.threads,
                         .shared_bytes = plan.shared_bytes,
                         .cooperative = plan.cooperative};
  prepare_relu_mask(params, plan.scalar_tail_count > 0, context);
  launch<abn_fused_kernel<T, kPass, kNhwc>>(context, grid, arguments);
}

}  // namespace triops::abn
