// The global memory through which the blocks of a channel tile exchange partial sums.
//
// 1. Every block calls reset_slots(), which fills the slots with kUnpublished, and then
//    wait_for_reset(), a grid barrier. That happens once per launch.
// 2. Each block publishes its sums for a channel in its own slot. Each slot is written once.
// 3. Readers poll until no word of a slot is kUnpublished. A word has the width of a sum and is its
//    own ready flag, so no fence is needed.
//
// Polling is safe only in a cooperative launch. A grid barrier for each tile would instead
// serialize block groups that are independent.
#pragma once

#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "inplace_abn/math.h"

namespace triops::abn {

// Up to three values, in whole vectors.
template <typename A>
struct PartialSumSlot {
  static constexpr int kVectors = 4 / Vec128<A>::kSize;
  Vec128<Bits<A>> vectors[kVectors];
};

template <typename A>
class ReductionWorkspace {
 public:
  // For each channel: one slot per block, and then one for the final coefficients.
  static TRIOPS_INLINE int64_t get_slot_count(int64_t channels, int blocks_per_tile) {
    return channels * (blocks_per_tile + 1);
  }

  TRIOPS_DEVICE ReductionWorkspace(PartialSumSlot<A>* slots, int blocks_per_tile)
      : slots_(slots), blocks_per_tile_(blocks_per_tile) {}

  // Every block of the grid calls this, and then wait_for_reset() before its first
  // publish_partial_sum().
  TRIOPS_DEVICE void reset_slots(int64_t channels) {
    const int64_t stride = int64_t{gridDim.x} * block_threads();
#pragma unroll 1
    for (int64_t i = int64_t{blockIdx.x} * block_threads() + thread_index();
         i < get_slot_count(channels, blocks_per_tile_) * PartialSumSlot<A>::kVectors;
         i += stride) {
      reinterpret_cast<uint4*>(slots_)[i] = {~0U, ~0U, ~0U, ~0U};
    }
#if CUDART_VERSION >= 12040
    arrival_ = cg::this_grid().barrier_arrive();
#endif
  }

  TRIOPS_DEVICE void wait_for_reset() {
#if CUDART_VERSION >= 12040
    cg::this_grid().barrier_wait(static_cast<unsigned&&>(arrival_));
#else
    cg::this_grid().sync();
#endif
  }

  TRIOPS_DEVICE PartialSumSlot<A>* partial_sum_slots(int64_t channel) const {
    return slots_ + get_slot_count(channel, blocks_per_tile_);
  }

  TRIOPS_DEVICE PartialSumSlot<A>* coefficient_slot(int64_t channel) const {
    return partial_sum_slots(channel) + blocks_per_tile_;
  }

  static TRIOPS_DEVICE void publish_partial_sum(PartialSumSlot<A>* slot, const Sums<A>& sums) {
    SlotValues values{};
    // kUnpublished is a NaN, so a sum with the same bits becomes another NaN.
#pragma unroll
    for (int k = 0; k < 3; ++k)
      values.of[k] = min<Word>(bit_cast<Word>(sums.values[k]), kUnpublished - 1);
#pragma unroll
    for (int i = 0; i < PartialSumSlot<A>::kVectors; ++i) {
      store_volatile(slot->vectors + i, bit_cast<PartialSumSlot<A>>(values).vectors[i]);
    }
  }

  // The sum of the first kCount values of slots first, first + step, ... below `end`.
  template <int kCount, int kLoadsInFlight>
  static TRIOPS_DEVICE Sums<A> wait_and_reduce_partials(const PartialSumSlot<A>* slots, int first,
                                                        int end, int step) {
    Sums<A> total{};
#pragma unroll 1
    while (first < end) {
      SlotValues polled[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i * step < end) polled[i] = read(slots + first + i * step);
      }
      // In order, up to the first unpublished slot.
#pragma unroll
      for (const SlotValues& values : polled) {
        bool missing = false;
#pragma unroll
        for (int k = 0; k < kCount; ++k) missing |= values.of[k] == kUnpublished;
        if (missing) break;
#pragma unroll
        for (int k = 0; k < kCount; ++k) total.values[k] += bit_cast<A>(values.of[k]);
        first += step;
      }
    }
    return total;
  }

 private:
  using Word = Bits<A>;
  static constexpr Word kUnpublished = ~Word{0};

  struct SlotValues {
    Word of[4];
  };

  static TRIOPS_DEVICE SlotValues read(const PartialSumSlot<A>* slot) {
    PartialSumSlot<A> copy;
#pragma unroll
    for (int i = 0; i < PartialSumSlot<A>::kVectors; ++i)
      copy.vectors[i] = load_volatile(slot->vectors + i);
    return bit_cast<SlotValues>(copy);
  }

  PartialSumSlot<A>* slots_;
  int blocks_per_tile_;
  unsigned arrival_ = 0;
};

}  // namespace triops::abn
