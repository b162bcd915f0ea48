// The CPU's loops where the channels are innermost, or the planes are small.
#pragma once

#include <numeric>

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "inplace_abn/cpu/simd_ops.h"

namespace triops::abn {

// Several channels, column by column. A line is the tile's part of a row or, where the tile has
// whole rows, as many rows as fill whole vectors.
template <typename A, Pass kPass>
class NhwcLoop {
 public:
  NhwcLoop(const Shape& shape, const TileRange& tile, const Channel<A>* table)
      : shape_(shape), tile_(tile), width_(tile.channels * shape.inner) {
    if (tile.channels == shape.channels && width_ < 256) {
      const int64_t whole = kLanes / std::gcd<int64_t>(width_, kLanes);
      rows_ = round_up(ceil_div(128, width_), whole);
      if (8 * rows_ > tile.end - tile.begin) rows_ = 1;
    }
    padded_ = round_up(rows_ * width_, kLanes);
    columns_.resize(5 * padded_);
    for_each_column([&](int64_t channel, int64_t column) {
      const Coefficients<A>& one = table[tile.first_channel + channel];
      A* values = &columns_[column];
      values[0] = one.center;
      values[padded_] = one.scale;
      values[2 * padded_] = one.bias;
      values[3 * padded_] = one.slope;
      values[4 * padded_] = one.intercept;
    });
  }

  template <typename Ops, typename P = typename Ops::P>
  TRIOPS_INLINE void reduce(const Ops& ops, Sums<double>* sums) const {
    AlignedVector<A> partial_sums(3 * padded_);
    AlignedVector<double> totals(3 * padded_);
    const int64_t chunk_rows = kMaxTermsPerSum * rows_;
    for (int64_t begin = tile_.begin; begin < tile_.end; begin += chunk_rows) {
      for_each_row_block<P>(begin, chunk_rows, [&](const RowBlock& row_block) TRIOPS_LAMBDA_INLINE {
        const Coefficients<P> channels = coefficients<P>(row_block.column);
        A* lanes = &partial_sums[row_block.column];
        Sums<P> own{{P::load(lanes), P::load(lanes + padded_), P::load(lanes + 2 * padded_)}};
        row_block.template for_each_vector<P>(
            [&](int64_t offset, auto... count)
                TRIOPS_LAMBDA_INLINE { ops.add(channels, own, offset, count...); });
        own.values[0].store(lanes);
        own.values[1].store(lanes + padded_);
        if constexpr (kSums<kPass> == 3) own.values[2].store(lanes + 2 * padded_);
      });
      for (int64_t i = 0; i < kSums<kPass> * padded_; i += P::kSize) {
        add_lanes(P::load(&partial_sums[i]), &totals[i]);
        P(0).store(&partial_sums[i]);
      }
    }
    add_columns(totals.data(), sums);
  }

  // Iterates from the last rows to the first, for more cache hits after reduce().
  template <typename Ops, typename P = typename Ops::P>
  TRIOPS_INLINE void apply(const Ops& ops) const {
    const int64_t chunk_rows =
        round_up(ceil_div(int64_t{1} << 18U, width_), kLinesPerBlock * rows_);
    for (int64_t index = ceil_div(tile_.end - tile_.begin, chunk_rows); index-- > 0;) {
      for_each_row_block<P>(tile_.begin + index * chunk_rows, chunk_rows,
                            [&](const RowBlock& row_block) TRIOPS_LAMBDA_INLINE {
                              const Coefficients<P> channels = coefficients<P>(row_block.column);
                              row_block.template for_each_vector<P>(
                                  [&](int64_t offset, auto... count) TRIOPS_LAMBDA_INLINE {
                                    ops.write(channels, offset, count...);
                                  });
                            });
    }
  }

 private:
  static constexpr int64_t kLinesPerBlock = 4;

  // One vector's columns in kLinesPerBlock lines, which share one load of their coefficients.
  struct RowBlock {
    int64_t column;
    int64_t first;
    int64_t pitch;
    int64_t columns_left;
    int64_t end;  // Of the tile's last row.

    template <typename P, typename Body>
    TRIOPS_INLINE void for_each_vector(const Body& body) const {
      const int64_t past = first + kLinesPerBlock * pitch;
      if (columns_left >= P::kSize && past - pitch + P::kSize <= end) {
        // Unrolled, this loop has more addresses than there are registers.
        TRIOPS_NO_UNROLL
        for (int i = 0; i < kLinesPerBlock; ++i) body(first + i * pitch);
        return;
      }
      for (int64_t offset = first; offset < min(past, end); offset += pitch) {
        body(offset, min<int64_t>(min(columns_left, end - offset), P::kSize));
      }
    }
  };

  template <typename P, typename Body>
  TRIOPS_INLINE void for_each_row_block(int64_t begin, int64_t rows, const Body& body) const {
    const int64_t column_offset = tile_.first_channel * shape_.inner;
    const int64_t pitch = rows_ * shape_.row();
    const int64_t length = rows_ * width_;
    const int64_t end = (min(begin + rows, tile_.end) - 1) * shape_.row() + column_offset + width_;
    for (int64_t start = begin * shape_.row() + column_offset; start < end;
         start += kLinesPerBlock * pitch) {
      for (int64_t column = 0; column < length; column += P::kSize) {
        body(RowBlock{column, start + column, pitch, length - column, end});
      }
    }
  }

  template <typename P>
  TRIOPS_INLINE Coefficients<P> coefficients(int64_t column) const {
    const A* values = &columns_[column];
    return {P::load(values), P::load(values + padded_), P::load(values + 2 * padded_),
            P::load(values + 3 * padded_), P::load(values + 4 * padded_)};
  }

  // Calls body(channel of the tile, column of a line).
  template <typename Body>
  void for_each_column(const Body& body) const {
    for (int64_t row = 0, column = 0; row < rows_; ++row) {
      for (int64_t channel = 0; channel < tile_.channels; ++channel) {
        for (int64_t i = 0; i < shape_.inner; ++i) body(channel, column++);
      }
    }
  }

  void add_columns(const double* totals, Sums<double>* sums) const {
    for_each_column([&](int64_t channel, int64_t column) {
      for (int k = 0; k < kSums<kPass>; ++k)
        sums[channel].values[k] += totals[k * padded_ + column];
    });
  }

  Shape shape_;
  TileRange tile_;
  int64_t width_;
  int64_t rows_ = 1;          // In a line.
  int64_t padded_;            // A line's length.
  AlignedVector<A> columns_;  // (coefficients, padded)
};

}  // namespace triops::abn
