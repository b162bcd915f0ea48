// The two mappings of a block's threads to a channel tile, and their block-level reductions.
#pragma once

#include <concepts>

#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "inplace_abn/cuda/element_access.cuh"
#include "inplace_abn/cuda/fused_plan.h"
#include "inplace_abn/cuda/kernel_utils.cuh"
#include "inplace_abn/cuda/reduction_workspace.cuh"

namespace triops::abn {

// One block's view of the tile that its block group is working on.
struct ChannelTile {
  int64_t first_channel;
  int channels;
  int block_rank;
  int table_offset;

  // A block has two tables, so that it fills the next tile's during this tile's reduction.
  template <typename A>
  TRIOPS_DEVICE Channel<A>* table() const {
    return get_dynamic_smem<Channel<A>>(table_offset);
  }
};

template <typename T>
struct FusedArgs {
  Params params;
  FusedPlan plan;
  ReductionConstants constants;
  ActivationParams<Acc<T>> activation_params;
  // These two are those of params.get_result_params().
  ActivationParams<Acc<T>> result_activation_params;
  const void* result_grad_output;
  ReluMaskLayout mask_layout;
  FastDivmod width;
  FastDivmod inner;
  FastDivmod scalar_tail_count;
  FastDivmod blocks_per_tile;
  FastDivmod stride;  // From a thread's step to its next: vectors along planes, or rows.
  FastDivmod stage;
  FastDivmod channels_per_tile;
  PartialSumSlot<Acc<T>>* workspace;

  TRIOPS_DEVICE ChannelTile tile(int64_t index, int block_rank, int table_offset = 0) const {
    const int64_t first = index * plan.channels_per_tile;
    return {first,
            static_cast<int>(min<int64_t>(plan.channels_per_tile, params.shape.channels - first)),
            block_rank, table_offset};
  }

  // How many of first, first + stride, ... are below `end`.
  TRIOPS_DEVICE int steps(int first, int end) const {
    return stride.quotient(end - first + stride.value() - 1);
  }
};

// A mapping of a block's threads to the elements of a channel tile.
template <typename Iterator, typename A = typename Iterator::A>
concept TileIterator = requires(const Iterator iterator, int index, Coefficients<A>* channels,
                                Sums<A>* sums, void (*body)(const int64_t*)) {
  Iterator::kChannels;  // For which a thread keeps separate sums.
  Iterator::kTailElementsPerBatch;
  { iterator.steps() } -> std::same_as<int>;                  // This thread's vectors.
  { iterator.vector_index(index) } -> std::same_as<int64_t>;  // In the tensor, for a step.
  iterator.for_each_tail_element(body);
  iterator.read_coefficients(channels);
  iterator.template store_partial_sums<1>(sums);
  { iterator.partial_sums() } -> std::same_as<int>;  // For each channel.
  { iterator.partial_sum(index, index, index) } -> std::convertible_to<A>;
  iterator.template restore_ring<1>(sums);
};

// Threads iterate over the planes of one channel.
template <typename T>
class NchwIterator {
 public:
  using A = Acc<T>;
  static constexpr int kSize = Vec128<T>::kSize;
  static constexpr int kChannels = 1;
  static constexpr int kTailElementsPerBatch = 4;

  TRIOPS_DEVICE NchwIterator(const FusedArgs<T>& args, const ChannelTile& tile)
      : args_(args),
        tile_(tile),
        start_(tile.first_channel * args.params.shape.inner),
        first_(tile.block_rank * block_threads() + thread_index()) {}

  TRIOPS_DEVICE int steps() const {
    return args_.steps(first_, static_cast<int>(args_.params.shape.outer) * args_.plan.width);
  }

  TRIOPS_DEVICE int64_t vector_index(int step) const {
    const int index = first_ + step * args_.stride.value();
    const auto plane = static_cast<unsigned>(args_.width.quotient(index));
    const auto start =
        static_cast<uint64_t>(start_ + (kSize - 1) + plane * args_.params.shape.row());
    return static_cast<int64_t>(start / kSize + (index - plane * args_.width.value()));
  }

  // Calls body(offsets) with a few offsets at a time, for the elements around the planes' vectors.
  template <typename Body>
  TRIOPS_DEVICE void for_each_tail_element(const Body& body) const {
    const Shape& shape = args_.params.shape;
    const FastDivmod& scalar_tail_count = args_.scalar_tail_count;
    int64_t plane = scalar_tail_count.quotient(first_);
    int64_t index = scalar_tail_count.remainder(first_);
    while (plane < shape.outer) {
      int64_t offsets[kTailElementsPerBatch] = {kNoElement, kNoElement, kNoElement, kNoElement};
#pragma unroll
      for (int64_t& offset : offsets) {
        if (plane >= shape.outer) break;
        const int64_t start = start_ + plane * shape.row();
        const int64_t skipped =
            index < (-start & (kSize - 1)) ? 0 : int64_t{args_.plan.width} * kSize;
        offset = start + index + skipped;
        plane += scalar_tail_count.quotient(args_.stride.value());
        index += scalar_tail_count.remainder(args_.stride.value());
        if (index >= args_.plan.scalar_tail_count) {
          index -= args_.plan.scalar_tail_count;
          ++plane;
        }
      }
      body(offsets);
    }
  }

  TRIOPS_DEVICE void read_coefficients(Coefficients<A>* channels) const {
    *channels = *tile_.table<A>();
  }

  // Leaves each warp's sums in shared memory, for partial_sum(). Ends with a barrier.
  template <int kCount>
  TRIOPS_DEVICE void store_partial_sums(const Sums<A>* own) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const A sum = warp_all_reduce_sum(own->values[k]);
      if (lane_index() == 0) partial_sum(0, warp_index(), k) = sum;
    }
    __syncthreads();
  }

  TRIOPS_DEVICE int partial_sums() const { return block_warps(); }

  TRIOPS_DEVICE A& partial_sum(int /*channel*/, int index, int k) const {
    return get_dynamic_smem<A>(args_.plan.sums_offset)[k * kWarpSize + index];
  }

  template <int kCount>
  TRIOPS_DEVICE void restore_ring(const Sums<A>* /*own*/) const {}

 private:
  const FusedArgs<T>& args_;
  ChannelTile tile_;
  int64_t start_;
  int first_;
};

// A thread owns one vector's columns of the tile, and iterates over the lines.
template <typename T>
class NhwcIterator {
 public:
  using A = Acc<T>;
  static constexpr int kSize = Vec128<T>::kSize;
  static constexpr int kChannels = kSize;
  static constexpr int kTailElementsPerBatch = kSize;

  TRIOPS_DEVICE NhwcIterator(const FusedArgs<T>& args, const ChannelTile& tile)
      : args_(args),
        plan_(args.plan),
        tile_(tile),
        slot_(args.width.remainder(thread_index())),
        line_(tile.block_rank * plan_.lines_per_step + args.width.quotient(thread_index())),
        start_(line_ * plan_.line_length + tile.first_channel * args.params.shape.inner) {}

  TRIOPS_DEVICE int steps() const { return plan_.is_vectorized ? own_lines() : 0; }

  TRIOPS_DEVICE int64_t vector_index(int step) const {
    const uint64_t line = static_cast<uint64_t>(plan_.line_length) / kSize;
    return static_cast<int64_t>(static_cast<uint64_t>(start_) / kSize + slot_ +
                                static_cast<unsigned>(step) * (line * args_.stride.value()));
  }

  // Calls body(offsets) with the offsets of this thread's columns: in all of its lines if they are
  // not aligned, and otherwise in the tensor's last, partial line.
  template <typename Body>
  TRIOPS_DEVICE void for_each_tail_element(const Body& body) const {
    const bool last_only = plan_.is_vectorized;
    const int lines = last_only ? (line_ == 0 && is_active() ? 1 : 0) : own_lines();
    const int end = last_only ? static_cast<int>(plan_.scalar_tail_count) : columns();
    int64_t start = last_only ? plan_.lines * plan_.line_length : start_;
#pragma unroll 1
    for (int done = 0; done < lines; ++done, start += args_.stride.value() * plan_.line_length) {
      int64_t offsets[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) offsets[i] = column(i) < end ? start + column(i) : kNoElement;
      body(offsets);
    }
  }

  TRIOPS_DEVICE void read_coefficients(Coefficients<A>* channels) const {
    const Channel<A>* table = tile_.table<A>();
    if (plan_.column_is_channel) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) channels[i] = table[slot_ * kSize + i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      channels[i] = table[args_.channels_per_tile.remainder(args_.inner.quotient(column(i)))];
    }
  }

  // Stores each column's sums in shared memory, for partial_sum(). They are swapped with the first
  // steps of the ring, which stay in registers until restore_ring().
  template <int kCount>
  TRIOPS_DEVICE void store_partial_sums(Sums<A>* own) const {
    swap_with_smem<kCount, true>(own);
    __syncthreads();
    if (plan_.lines_per_step == 1) return;
    // A warp adds up one vector of each thread, with its lanes across as many lines as fit.
    const int width = plan_.width;
    const int stride = max(kWarpSize - args_.width.remainder(kWarpSize), width);
    constexpr int kVectors = kCount * kVectorsPerSum;
#pragma unroll 1
    for (int task = warp_index(); task < kVectors * ceil_div(width, kWarpSize);
         task += block_warps()) {
      const int first = task / kVectors * kWarpSize + lane_index();
      Vec128<A>* vectors = ring() + task % kVectors * block_threads();
      const int end = first < stride ? plan_.lines_per_step * width : 0;
      Vec128<A> total{};
#pragma unroll 4
      for (int thread = first; thread < end; thread += stride) {
        const Vec128<A> more = load_vector<A>(vectors + thread);
#pragma unroll
        for (int i = 0; i < kAccVectorSize; ++i) total.values[i] += more.values[i];
      }
#pragma unroll 1
      for (int distance = width; distance < stride; distance *= 2) {
#pragma unroll
        for (A& value : total.values) {
          const A more = __shfl_down_sync(kFullWarp, value, distance);
          if (lane_index() + distance < stride) value += more;
        }
      }
      if (first < width) store_vector(vectors + first, total);
    }
    __syncthreads();
  }

  TRIOPS_DEVICE int partial_sums() const { return plan_.fold * args_.inner.value(); }

  TRIOPS_DEVICE A partial_sum(int channel, int index, int k) const {
    const int inner = args_.inner.value();
    const unsigned column = args_.inner.quotient(index) * (plan_.channels_per_tile - 1) * inner +
                            channel * inner + index;
    const unsigned slot = plan_.is_vectorized ? column / kSize : args_.width.remainder(column);
    const unsigned i = plan_.is_vectorized ? column % kSize : args_.width.quotient(column);
    return ring()[(k * kVectorsPerSum + i / kAccVectorSize) * block_threads() + slot]
        .values[i % kAccVectorSize];
  }

  template <int kCount>
  TRIOPS_DEVICE void restore_ring(Sums<A>* own) const {
    swap_with_smem<kCount, false>(own);
  }

 private:
  static constexpr int kAccVectorSize = Vec128<A>::kSize;
  static constexpr int kVectorsPerSum = kSize / kAccVectorSize;

  TRIOPS_DEVICE Vec128<A>* ring() const { return get_dynamic_smem<Vec128<A>>(plan_.ring_offset); }

  template <int kCount, bool kLoads>
  TRIOPS_DEVICE void swap_with_smem(Sums<A>* own) const {
#pragma unroll
    for (int j = 0; j < kCount * kVectorsPerSum; ++j) {
      Vec128<A>* slot = ring() + j * block_threads() + thread_index();
      const Vec128<A> loaded = kLoads ? load_vector<A>(slot) : Vec128<A>{};
      Vec128<A> stored;
#pragma unroll
      for (int i = 0; i < kAccVectorSize; ++i) {
        A& value = own[j % kVectorsPerSum * kAccVectorSize + i].values[j / kVectorsPerSum];
        stored.values[i] = value;
        value = loaded.values[i];
      }
      store_vector(slot, stored);
    }
  }

  TRIOPS_DEVICE int columns() const { return tile_.channels * partial_sums(); }

  // Where the rows are unaligned, adjacent threads take adjacent elements.
  TRIOPS_DEVICE int column(int element) const {
    return plan_.is_vectorized ? slot_ * kSize + element : slot_ + element * plan_.width;
  }

  TRIOPS_DEVICE bool is_active() const {
    return thread_index() < plan_.lines_per_step * plan_.width && column(0) < columns();
  }

  TRIOPS_DEVICE int own_lines() const { return is_active() ? args_.steps(line_, plan_.lines) : 0; }

  const FusedArgs<T>& args_;
  const FusedPlan& plan_;
  ChannelTile tile_;
  int slot_;
  int line_;
  int64_t start_;
};

}  // namespace triops::abn
