// The launch plan of abn_fused_kernel: a pure function of sizes and device limits.
//
// The channels are divided into tiles, and a group of `blocks_per_tile` blocks processes one tile
// at a time. A block reads its part in steps of one 16-byte vector per thread, through a ring
// buffer in shared memory. What the ring still holds after the reduction is not read again.
#pragma once

#include <numeric>
#include <stdexcept>
#include <string>

#include "common/tuning.h"
#include "inplace_abn/math.h"

namespace triops::abn {

constexpr int kDefaultThreads = 256;
constexpr int kMaxThreads = 512;
constexpr int kStages = 4;        // The ring is filled and emptied in this many stages.
constexpr int kSlotsPerPoll = 5;  // Partial sums of other blocks that a thread loads at once.

// Threads that fit on a multiprocessor, given the registers that the launch bounds allow.
constexpr int get_fused_threads_per_sm(bool is_nhwc, int element_size) {
  return is_nhwc || element_size == 8 ? kMaxThreads : 2 * kMaxThreads;
}

// Planes that are shorter than a cache line, or that are unaligned in aligned rows, are read as
// columns of the rows.
inline bool use_nhwc_iterator(const Shape& shape, Dtype dtype, bool aligned) {
  const int element = get_element_size(dtype);
  const bool aligned_planes = shape.inner * element % kVectorBytes == 0;
  const bool aligned_rows = aligned && shape.row() * element % kVectorBytes == 0;
  const bool is_profitable =
      shape.inner * element < kCacheLineBytes || (aligned_rows && !aligned_planes);
  return shape.inner <= kDefaultThreads && get_override_or(TuningParam::abn_nhwc, is_profitable);
}

struct FusedPlan {
  int64_t tile_count;
  int64_t block_group_count;
  // Elements that are not in aligned vectors, and so bypass the ring: of each plane, of each line,
  // or if `is_vectorized`, of a last partial line.
  int64_t scalar_tail_count;

  // A line is a row of the tensor, or as many short rows as make a whole number of vectors.
  int64_t line_length;
  int fold;
  int lines;
  int lines_per_step;

  // If true, a thread owns one vector of a line of several channels, with sums for each of its
  // elements. Otherwise a tile is one channel, and threads iterate over its planes.
  bool is_nhwc;
  bool column_is_channel;
  bool is_vectorized;
  bool cooperative;
  int threads;
  int channels_per_tile;
  int width;  // Vectors in a tile's line, or whole aligned ones in every plane.
  int steps;  // Of a whole tile.
  int blocks_per_tile;

  int ring;              // Steps that stay in shared memory.
  int stage;             // Steps in one stage of the ring.
  bool fits_in_smem;     // Whether the ring holds a block's whole part.
  bool use_evict_first;  // Whether loads are marked evict-first, so that L2 keeps the results.

  // A lane group adds up a channel's partial sums. With few blocks per tile, every block does that
  // for all channels. With many, one block reduces each channel and publishes its coefficients in a
  // second stage.
  bool use_two_stage_reduction;
  int log2_lanes_per_channel;
  int log2_lanes_per_owned_channel;

  // Start delay, in clock cycles, between blocks on one SM. Without it they all reach the
  // cross-block reduction at once, and no loads are in flight.
  int stagger;
  int multiprocessors;
  int resident_blocks;

  int sums_offset;
  int ring_offset;
  int shared_bytes;
};

class FusedPlanner {
 public:
  // `aligned` says that all tensors start on a vector boundary.
  FusedPlanner(const Shape& shape, Dtype dtype, int tensors, bool aligned,
               const DeviceLimits& limits)
      : shape_(shape),
        dtype_(dtype),
        limits_(limits),
        element_(get_element_size(dtype)),
        acc_(get_element_size(get_acc_dtype(dtype))),
        vector_(kVectorBytes / element_),
        tensors_(tensors),
        aligned_(aligned) {}

  FusedPlan plan() {
    partition_channels();
    const auto threads = static_cast<int>(
        clamp<int64_t>(round_up(plan_.lines * slots(), kWarpSize), kWarpSize, kDefaultThreads));
    set_threads(get_override_or(TuningParam::abn_threads, threads));
    if (get_override_or(TuningParam::abn_blocks_per_tile, 0) > 0 || !try_one_block_per_tile())
      plan_block_groups();
    plan_.cooperative = plan_.blocks_per_tile > 1;
    const int steps = plan_.is_vectorized ? ceil_div(plan_.steps, plan_.blocks_per_tile) : 0;
    const bool fits = steps <= get_ring_capacity(blocks_);
    plan_.fits_in_smem = fits;
    // A stage of fewer steps costs more in setup than it gains in overlap.
    const int shortest = kMinVectorsPerStage / tensors_;
    plan_.stage =
        fits ? max(ceil_div(steps, kStages), shortest) : get_ring_capacity(blocks_) / kStages;
    plan_.ring = fits ? steps : plan_.stage * kStages;
    plan_.shared_bytes =
        plan_.ring_offset + max(plan_.ring, get_swapped_step_count()) * step_bytes();
    plan_.use_evict_first = shape_.elements() * element_ <= int64_t{tensors_} * kHalfOfL2;
    plan_lane_groups();
    stagger_blocks();
    return plan_;
  }

 private:
  static constexpr int kHalfOfL2 = 20 << 20;
  static constexpr int kMaxBlocksPerSm = 8;
  static constexpr int kMinVectorsPerStage = 4;
  // Of one accumulator for each of a tile's channels: for channels-last, and for small planes.
  static constexpr int kMaxChannelsLastTileBytes = 1024;
  static constexpr int kMaxSmallPlaneTileBytes = 512;
  // From this many rows, backward's tile of one cache line exceeds the chip's shared memory.
  static constexpr int64_t kMinRowsForTwoLines = 1 << 17;
  // Rows times input tensors: the range in which a tile of one sector suits one block.
  static constexpr int64_t kMinRowsForOneSector = 257;
  static constexpr int64_t kMaxRowsForOneSector = 3072;
  static constexpr int64_t kMaxRowsToReuseLines = 20000;
  static constexpr int kMaxStepsForOneBlock = 8;       // Where the tiles don't fill the GPU.
  static constexpr int kMaxVectorsForSmallBlocks = 5;  // For each thread.
  static constexpr int kMinNhwcBytesForLargeBlocks = 5 << 18;

  // The channel tables must leave shared memory for the ring.
  int64_t get_max_tile_channels() const {
    return (shape_.inner == 1 ? kMaxChannelsLastTileBytes : kMaxSmallPlaneTileBytes) / acc_;
  }

  void partition_channels() {
    if (shape_.outer * (shape_.inner == 1 ? 1 : ceil_div(shape_.inner, vector_)) > (1 << 30)) {
      throw std::runtime_error("x: expected at most 16 GiB in one channel, got " +
                               std::to_string(shape_.count() * element_) + " bytes");
    }
    plan_.is_nhwc = use_nhwc_iterator(shape_, dtype_, aligned_);
    plan_.fold = 1;
    plan_.is_nhwc ? partition_nhwc() : partition_nchw();
    plan_.lines = static_cast<int>(shape_.outer / plan_.fold);
    plan_.line_length = plan_.fold * shape_.row();
    plan_.tile_count = ceil_div(shape_.channels, plan_.channels_per_tile);
  }

  void partition_nchw() {
    const int64_t max_before = vector_ - std::gcd<int64_t>(shape_.inner, vector_);
    const int64_t width = aligned_ ? max<int64_t>(shape_.inner - max_before, 0) / vector_ : 0;
    plan_.channels_per_tile = 1;
    plan_.width = static_cast<int>(width);
    plan_.scalar_tail_count = shape_.inner - width * vector_;
    plan_.is_vectorized = width > 0;
  }

  void partition_nhwc() {
    const auto multiple = [&](int64_t length) {
      return vector_ / std::gcd<int64_t>(length, vector_);
    };
    const int64_t fold = multiple(shape_.row());
    const bool folds = aligned_ && fold > 1 && shape_.channels <= get_max_tile_channels() &&
                       fold * shape_.row() <= kDefaultThreads * int64_t{vector_};
    const int64_t channels =
        folds ? shape_.channels : get_channels_per_tile(multiple(shape_.inner));
    if (folds) plan_.fold = static_cast<int>(fold);
    plan_.channels_per_tile = static_cast<int>(channels);
    plan_.width = static_cast<int>(ceil_div(plan_.fold * channels * shape_.inner, vector_));
    plan_.is_vectorized = folds || (aligned_ && fold == 1);
    plan_.scalar_tail_count =
        (plan_.is_vectorized ? shape_.outer % plan_.fold : 1) * channels * shape_.inner;
    plan_.column_is_channel = aligned_ && fold == 1 && shape_.inner == 1;
  }

  // A cache line, or two where no narrower tile would fit on the chip either. A small tensor is
  // bound by latency, and there narrow tiles shorten or avoid the cross-block reduction.
  int64_t get_tile_row_bytes() const {
    if (shape_.elements() * element_ > kHalfOfL2 / 2)
      return (shape_.outer >= kMinRowsForTwoLines ? 2 : 1) * int64_t{kCacheLineBytes};
    const int64_t rows = shape_.outer * tensors_;
    const bool fits_a_block = rows >= kMinRowsForOneSector && rows <= kMaxRowsForOneSector;
    return fits_a_block &&
                   shape_.row() * element_ <= int64_t{kSectorBytes} * limits_.multiprocessors
               ? kSectorBytes
               : 2 * kSectorBytes;
  }

  // Tiles start on a vector boundary. Those of few rows are widened to fill a block.
  int64_t get_channels_per_tile(int64_t multiple) const {
    const int64_t plane_bytes = shape_.inner * element_;
    const int64_t row_bytes = shape_.row() * element_;
    int64_t bytes = get_override_or(TuningParam::abn_tile_bytes, get_tile_row_bytes());
    // Tiles that can't be aligned with cache lines are made wide, so that they share few lines.
    // With many rows, a shared line is evicted from L2 before the next tile reads it.
    if (shape_.inner == 1 && bytes >= kCacheLineBytes && row_bytes % kCacheLineBytes != 0) {
      const int64_t min_tile_count = ceil_div(shape_.channels, get_max_tile_channels());
      const int64_t tile_count =
          shape_.outer > kMaxRowsToReuseLines ? 1 : row_bytes / kCacheLineBytes / 2;
      bytes = ceil_div(row_bytes, max(tile_count, min_tile_count));
    }
    int64_t channels =
        round_up(min<int64_t>(ceil_div(bytes, plane_bytes), get_max_tile_channels()), multiple);
    const auto can_widen = [&](int64_t wider) {
      const int64_t steps = shape_.channels > wider * limits_.multiprocessors ? 4 : 1;
      return wider <= get_max_tile_channels() &&
             wider * plane_bytes * max<int64_t>(shape_.outer, 4) <=
                 steps * kDefaultThreads * kVectorBytes;
    };
    while (can_widen(2 * channels)) channels *= 2;
    return min(channels, shape_.channels);
  }

  // Threads that a row or a plane can keep busy.
  int64_t slots() const { return plan_.width > 0 ? plan_.width : ceil_div(shape_.inner, vector_); }

  void set_threads(int threads) {
    if (plan_.is_nhwc) {
      // There is a thread for each channel too.
      const int min_threads = round_up(max(plan_.width, plan_.channels_per_tile), kWarpSize);
      plan_.threads = max(round_up(threads / plan_.width * plan_.width, kWarpSize), min_threads);
      plan_.lines_per_step = plan_.threads / plan_.width;
      plan_.steps = ceil_div(plan_.lines, plan_.lines_per_step);
    } else {
      plan_.threads = threads;
      plan_.steps = static_cast<int>(ceil_div(shape_.outer * slots(), threads));
    }
    const auto channel_bytes = static_cast<int>(sizeof(Channel<float>) / sizeof(float)) * acc_;
    plan_.sums_offset = 2 * round_up(plan_.channels_per_tile * channel_bytes, kVectorBytes);
    plan_.ring_offset =
        round_up(plan_.sums_offset + (plan_.is_nhwc ? 0 : 3 * kWarpSize * acc_), kCacheLineBytes);
  }

  // The ring steps that NhwcIterator's partial sums occupy.
  int get_swapped_step_count() const {
    return plan_.is_nhwc ? ceil_div((tensors_ + 1) * acc_ / element_, tensors_) : 0;
  }

  int step_bytes() const { return plan_.threads * kVectorBytes * tensors_; }

  int get_max_blocks_per_sm() const {
    return min(get_fused_threads_per_sm(plan_.is_nhwc, element_) / plan_.threads, kMaxBlocksPerSm);
  }

  // Steps that a block can hold when `blocks` share a multiprocessor.
  int get_ring_capacity(int blocks) const {
    return (limits_.shared_per_block(blocks) - plan_.ring_offset) / step_bytes();
  }

  // Switches to blocks of `threads`, unless `blocks` of them on an SM would leave a ring of fewer
  // than steps() steps, or too short for the partial sums.
  template <typename Steps>
  void resize_blocks(int threads, int blocks, const Steps& steps) {
    const int before = plan_.threads;
    set_threads(get_override_or(TuningParam::abn_threads, threads));
    const int min_steps = max(steps(), get_swapped_step_count());
    if (blocks > get_max_blocks_per_sm() || get_ring_capacity(blocks) < min_steps)
      set_threads(before);
  }

  // One block per tile needs no cross-block reduction. That is faster where the tiles fill the GPU,
  // or are so small that the reduction's latency would dominate.
  bool try_one_block_per_tile() {
    const bool fills_gpu = 4 * plan_.tile_count >= 3 * int64_t{limits_.multiprocessors};
    const int blocks = plan_.tile_count <= limits_.multiprocessors ? 1 : 2;
    if (plan_.steps >
        (fills_gpu ? get_ring_capacity(blocks) : min(kMaxStepsForOneBlock, get_ring_capacity(1))))
      return false;
    const auto all_steps = [&] { return plan_.steps; };
    if (plan_.steps > get_ring_capacity(get_max_blocks_per_sm()) ||
        (blocks == 1 && plan_.steps > kStages)) {
      resize_blocks(kMaxThreads, blocks, all_steps);
    } else if (plan_.is_nhwc && plan_.tile_count > 2 * int64_t{limits_.multiprocessors}) {
      resize_blocks(plan_.threads / 2, 4, all_steps);  // Hides the reduction's latency.
    } else if (!plan_.is_nhwc && plan_.tile_count > 4 * int64_t{limits_.multiprocessors} &&
               plan_.steps * tensors_ <= kMaxVectorsForSmallBlocks) {
      resize_blocks(min(plan_.threads, kDefaultThreads / 2), kMaxBlocksPerSm,
                    all_steps);  // Less setup.
    }
    plan_.blocks_per_tile = 1;
    plan_.block_group_count = plan_.tile_count;
    return true;
  }

  // The size of a block's part, as a percentage of its ring. Reading the excess again from L2 can
  // be faster than more rounds of cross-block reduction, which is slow for NHWC and for large block
  // groups.
  int get_smem_percent() const {
    const int64_t blocks_per_tile = ceil_div(plan_.steps, get_ring_capacity(blocks_));
    const int64_t blocks = int64_t{limits_.multiprocessors} * blocks_;
    constexpr int kFitsInRing = 100;
    constexpr int kSmallExcess = 130;
    constexpr int kLargeExcess = 200;
    constexpr int kNhwcExcess = 400;
    if (plan_.is_nhwc) return kNhwcExcess;
    if (4 * blocks_per_tile > blocks) return kLargeExcess;
    const bool has_few_rounds = blocks_per_tile * plan_.tile_count <= 3 * blocks;
    return 8 * blocks_per_tile > blocks || has_few_rounds ? kSmallExcess : kFitsInRing;
  }

  void plan_block_groups() {
    // Few, large blocks have the fewest partial sums and the least setup for their data.
    const bool one_round =
        plan_.steps * plan_.tile_count <= int64_t{limits_.multiprocessors} * get_ring_capacity(1);
    const bool large = shape_.elements() * element_ > kMinNhwcBytesForLargeBlocks;
    if (plan_.steps > 4 * kStages && (plan_.is_nhwc ? large : one_round)) {
      resize_blocks(kMaxThreads, 1, [] { return kStages; });
    }
    const int default_blocks = tensors_ == 1 && !one_round && plan_.scalar_tail_count == 0 ? 3 : 2;
    blocks_ = min(get_override_or(TuningParam::abn_blocks_per_sm,
                                  max(default_blocks, kMaxThreads / plan_.threads)),
                  get_max_blocks_per_sm());
    while (blocks_ > 1 && get_ring_capacity(blocks_) < kStages) --blocks_;

    const int blocks = limits_.multiprocessors * blocks_;
    const int steps_per_block = get_ring_capacity(blocks_) *
                                get_override_or(TuningParam::abn_smem_percent, get_smem_percent()) /
                                100;
    const int needed =
        get_override_or(TuningParam::abn_blocks_per_tile, ceil_div(plan_.steps, steps_per_block));
    const int64_t rounds = ceil_div(plan_.tile_count, blocks / clamp(needed, 1, blocks));
    plan_.block_group_count = ceil_div(plan_.tile_count, rounds);
    const int max_useful_blocks = max(ceil_div(plan_.steps, kStages / tensors_), 1);
    plan_.blocks_per_tile =
        min(static_cast<int>(blocks / plan_.block_group_count),
            get_override_or(TuningParam::abn_blocks_per_tile, max_useful_blocks));
  }

  void plan_lane_groups() {
    const auto get_log2_lanes = [&](int channels) {
      int bits = 0;
      while (bits < 5 && channels << (bits + 1) <= plan_.threads) ++bits;
      return bits;
    };
    plan_.log2_lanes_per_channel = get_log2_lanes(plan_.channels_per_tile);
    const int64_t addends = max<int64_t>(plan_.fold * shape_.inner, plan_.blocks_per_tile);
    while (plan_.log2_lanes_per_channel > 0 && addends <= 1 << (plan_.log2_lanes_per_channel - 1))
      --plan_.log2_lanes_per_channel;
    plan_.use_two_stage_reduction =
        plan_.cooperative && plan_.blocks_per_tile > kSlotsPerPoll << plan_.log2_lanes_per_channel;
    plan_.log2_lanes_per_owned_channel =
        get_log2_lanes(ceil_div(plan_.channels_per_tile, plan_.blocks_per_tile));
  }

  void stagger_blocks() {
    constexpr int kBytesPerCycle = 18;  // One SM's share of an H200's memory bandwidth.
    const int fitting = limits_.shared_per_multiprocessor /
                        (plan_.shared_bytes + limits_.shared_reserved_per_block);
    plan_.multiprocessors = limits_.multiprocessors;
    plan_.resident_blocks = limits_.multiprocessors * min(get_max_blocks_per_sm(), fitting);
    const bool several_rounds =
        2 * plan_.tile_count * plan_.blocks_per_tile > 3 * int64_t{plan_.resident_blocks};
    const int percent = get_override_or(TuningParam::abn_stagger, several_rounds ? 100 : 0);
    plan_.stagger = plan_.ring * step_bytes() / kBytesPerCycle * percent / 100;
  }

  Shape shape_;
  Dtype dtype_;
  DeviceLimits limits_;
  int element_;
  int acc_;
  int vector_;
  int tensors_;
  bool aligned_;
  int blocks_ = 1;  // That must fit on one SM.
  FusedPlan plan_{};
};

}  // namespace triops::abn
