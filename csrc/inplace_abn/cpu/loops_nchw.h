// The CPU's reduction and element-wise loops where a channel's planes are contiguous.
#pragma once

#include <numeric>

#include "inplace_abn/cpu/simd_ops.h"

namespace triops::abn {

// Writes elements [offset, end) in memory order, for a pass with no reduction. A plane must have at
// least kLanes elements. Its last vector extends into the next plane, because in place a masked
// store would stall the following load.
template <typename Ops, typename A, typename P = typename Ops::P>
TRIOPS_INLINE void stream_planes(const Ops& ops, const Shape& shape, const Channel<A>* table,
                                 int64_t offset, int64_t end) {
  int64_t channel = offset / shape.inner % shape.channels;
  for (int64_t plane_end = round_up(offset + 1, shape.inner); offset < end;
       plane_end += shape.inner) {
    const Coefficients<P> own = broadcast_coefficients<P>(table[channel]);
    for (; offset + P::kSize <= min(plane_end, end); offset += P::kSize) ops.write(own, offset);
    if (++channel == shape.channels) channel = 0;
    if (offset == min(plane_end, end)) continue;
    const Channel<A>& next = table[channel];
    const int64_t count = plane_end - offset;
    const Coefficients<P> both{own.center.first(count, next.center),
                               own.scale.first(count, next.scale), own.bias.first(count, next.bias),
                               own.slope.first(count, next.slope),
                               own.intercept.first(count, next.intercept)};
    if (offset + P::kSize > end) return ops.write(both, offset, end - offset);
    ops.write(both, offset);
    offset += P::kSize;
  }
}

// One channel, plane by plane.
template <typename A, Pass kPass>
class NchwLoop {
 public:
  TRIOPS_INLINE NchwLoop(const Shape& shape, const TileRange& tile, const Channel<A>* table)
      : shape_(shape), tile_(tile), channel_(table[tile.first_channel]) {}

  template <typename Ops, typename P = typename Ops::P>
  TRIOPS_INLINE void reduce(const Ops& ops, Sums<double>* sums) const {
    constexpr int64_t kPair = 2 * P::kSize;
    const Coefficients<P> channel = broadcast_coefficients<P>(channel_);
    double totals[3][P::kSize] = {};
    for (Cursor cursor = start(); cursor.left > 0;) {
      // Two sets of sums, to hide the latency of the addition.
      Sums<P> even{};
      Sums<P> odd{};
      for (int64_t terms_left = kMaxTermsPerSum * kPair; terms_left > 0 && cursor.left > 0;) {
        const Run run = take(cursor, terms_left);
        terms_left -= round_up(run.length, kPair);
        int64_t offset = run.offset;
        int64_t length = run.length;
        for (; length >= kPair; length -= kPair, offset += kPair) {
          ops.add(channel, even, offset);
          ops.add(channel, odd, offset + P::kSize);
        }
        if (length >= P::kSize) ops.add(channel, even, offset);
        const int64_t rest = length % P::kSize;
        if (rest > 0) ops.add(channel, odd, offset + length - rest, rest);
      }
      add_lanes(even.values[0] + odd.values[0], totals[0]);
      add_lanes(even.values[1] + odd.values[1], totals[1]);
      add_lanes(even.values[2] + odd.values[2], totals[2]);
    }
    for (int k = 0; k < kSums<kPass>; ++k) {
      sums->values[k] = std::accumulate(totals[k], totals[k] + P::kSize, 0.0);
    }
  }

  template <typename Ops, typename P = typename Ops::P>
  TRIOPS_INLINE void apply(const Ops& ops) const {
    const Coefficients<P> channel = broadcast_coefficients<P>(channel_);
    for (Cursor cursor = start(); cursor.left > 0;) {
      auto [offset, length] = take(cursor, cursor.left);
      for (; length >= P::kSize; length -= P::kSize, offset += P::kSize) ops.write(channel, offset);
      if (length > 0) ops.write(channel, offset, length);
    }
  }

 private:
  struct Run {
    int64_t offset;
    int64_t length;
  };

  struct Cursor {
    int64_t offset;
    int64_t left_in_plane;
    int64_t left;
  };

  TRIOPS_INLINE Cursor start() const {
    const int64_t within = tile_.begin % shape_.inner;
    return {tile_.begin / shape_.inner * shape_.row() + tile_.first_channel * shape_.inner + within,
            shape_.inner - within, tile_.end - tile_.begin};
  }

  TRIOPS_INLINE Run take(Cursor& cursor, int64_t max_length) const {
    const Run run{cursor.offset, min(min(cursor.left, cursor.left_in_plane), max_length)};
    cursor = {run.offset + run.length, cursor.left_in_plane - run.length, cursor.left - run.length};
    if (cursor.left_in_plane == 0) {
      cursor.offset += shape_.row() - shape_.inner;
      cursor.left_in_plane = shape_.inner;
    }
    return run;
  }

  Shape shape_;
  TileRange tile_;
  const Channel<A>& channel_;
};

}  // namespace triops::abn
