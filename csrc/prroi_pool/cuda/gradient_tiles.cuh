// The tiles in which a warp sums the feature gradient: one with its lanes along the channels, and
// one, for few channels, with its lanes along the columns.
#pragma once

#include <concepts>

#include "common/cuda/cp_async.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "prroi_pool/cuda/roi_search.cuh"

namespace triops::prroi {

constexpr int kPatch = kWarpSize / kTileSide;  // A warp takes this many bin rows at a time.

// Some pixels of one image and one chunk of channels.
struct Area {
  int image;
  int64_t first_channel;
  int channels;
  Range y;
  Range x;
};

// A RoI that overlaps a warp's tile, and the bins that do.
struct RoiOverlap {
  Axis y;
  Axis x;
  Range rows;
  Range columns;
  int64_t pooled_offset;
};

// Calls body(overlap) for those of candidates first, first + step, ... that overlap `area`.
template <typename Body>
TRIOPS_DEVICE void for_each_overlapping_roi(const Params& params, const Area& area,
                                            const Candidates& candidates, int first, int step,
                                            RoiOverlap* overlaps, const Body& body) {
  const Shape& shape = params.shape;
#pragma unroll 1
  for (; first < candidates.count; first += kWarpSize * step) {
    const int position = first + lane_index() * step;
    const int roi = candidates[min(position, candidates.count - 1)];
    const Box box = Box::read(params, roi);
    const bool overlaps_area = (position < candidates.count) &
                               box.overlaps_area(area.image, area.y, area.x) &
                               (box.kind(shape) == Box::Kind::kValid);
    unsigned rest = __ballot_sync(kFullWarp, overlaps_area);
    __syncwarp();
    if (overlaps_area) {
      const Axis y = box.axis(params, true);
      const Axis x = box.axis(params, false);
      overlaps[lane_index()] = {y, x, y.get_overlapping_bins(area.y, shape.pooled_height),
                                x.get_overlapping_bins(area.x, shape.pooled_width),
                                params.pooled_offset(roi, area.first_channel)};
    }
    __syncwarp();
#pragma unroll 1
    for (; rest != 0; rest &= rest - 1) body(overlaps[__ffs(static_cast<int>(rest)) - 1]);
  }
}

// Fills in the weights of kPatch bins from `bin` on, for kTileSide pixels from `pixel` on. Returns
// a bit for each that is not zero.
template <typename A>
TRIOPS_DEVICE unsigned write_patch_weights(const Axis& axis, int bin, int pixel,
                                           A (*weights)[kTileSide]) {
  const int own_bin = lane_index() / kTileSide;
  const int own_pixel = lane_index() % kTileSide;
  const A weight = axis.weight<A>(bin + own_bin, pixel + own_pixel);
  weights[own_bin][own_pixel] = weight;
  return __ballot_sync(kFullWarp, weight != 0);
}

// A lane's part of a tile: kCount columns or channels of each row.
template <typename A, int kCount>
struct LaneSums {
  A values[kTileSide][kCount] = {};

  // Rows are skipped by halves: a few weights of zero take less time than more branches.
  TRIOPS_DEVICE void add_line(const A* line, const A* y_weights, unsigned weighted_rows) {
    constexpr int kHalf = kTileSide / 2;
    A weights[kTileSide];
    load_aligned<kTileSide>(y_weights, weights);
#pragma unroll
    for (int first = 0; first < kTileSide; first += kHalf) {
      if ((weighted_rows >> first) % (1U << kHalf) == 0) continue;
#pragma unroll
      for (int i = 0; i < kHalf * kCount; ++i)
        values[first + i / kCount][i % kCount] += weights[first + i / kCount] * line[i % kCount];
    }
  }

  // May also be true where the values hold infinities of both signs.
  TRIOPS_DEVICE bool has_nan() const {
    A total = 0;
#pragma unroll
    for (int i = 0; i < kTileSide * kCount; ++i) total += values[i / kCount][i % kCount];
    return isnan(total);
  }

  TRIOPS_DEVICE void store(A* first, int row_pitch, int pitch) const {
#pragma unroll
    for (int i = 0; i < kTileSide * kCount; ++i)
      first[i / kCount * row_pitch + i % kCount * pitch] = values[i / kCount][i % kCount];
  }
};

// One warp's sums for a tile of the gradient of a map of T.
template <typename Tile, typename T>
concept GradientTile = requires(Tile tile, typename Tile::Scratch scratch, RoiOverlap overlap,
                                const T* grads, Acc<T>* sums) {
  { Tile::kShape } -> std::convertible_to<TileShape>;
  scratch.overlaps;  // For for_each_overlapping_roi.
  tile.add(overlap, grads);
  { tile.has_nan() } -> std::same_as<bool>;
  tile.store(sums);  // With the pitches of kShape.
};

template <typename T>
class ChannelTile {
 public:
  using A = Acc<T>;
  static constexpr TileShape kShape = kChannelTile;

  struct Scratch {
    A y_weights[kPatch][kTileSide];
    A x_weights[kPatch][kTileSide];
    A grads[kPatch * kPatch][kWarpSize + 2];
    RoiOverlap overlaps[kWarpSize];
  };

  TRIOPS_DEVICE ChannelTile(const Shape& shape, const Area& area, Scratch& scratch)
      : shape_(shape), area_(area), scratch_(scratch) {}

  TRIOPS_DEVICE void add(const RoiOverlap& overlap, const T* grads) {
    const Range rows{warp_broadcast(overlap.rows.begin), warp_broadcast(overlap.rows.end)};
    const Range columns{warp_broadcast(overlap.columns.begin), warp_broadcast(overlap.columns.end)};
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; row += kPatch) {
#pragma unroll 1
      for (int column = columns.begin; column < columns.end; column += kPatch) {
        add_patch(overlap, grads, row, min(rows.end - row, kPatch), column,
                  min(columns.end - column, kPatch));
      }
    }
  }

  TRIOPS_DEVICE bool has_nan() const { return sums_.has_nan(); }

  TRIOPS_DEVICE void store(A* sums) const {
    sums_.store(sums + lane_index() * kShape.pitch, kShape.width, 1);
  }

 private:
  // The lanes read along the bins, and later take one channel each out of shared memory. A patch
  // of two rows or columns is read with twice the channels at once.
  TRIOPS_DEVICE void copy_grads(const T* base_pointer, int rows, int columns) {
    constexpr int kLoadsInFlight = 4;
    const int column_bits = columns > 2 ? 2 : 1;
    const int bits = column_bits + (rows > 2 ? 2 : 1);
    const int row = (lane_index() & ((1 << bits) - 1)) >> column_bits;
    const int column = lane_index() & ((1 << column_bits) - 1);
    const int step = kWarpSize >> bits;
    const int last = area_.channels - 1;
    const T* source =
        base_pointer + (min(row, rows - 1) * shape_.pooled_width + min(column, columns - 1));
    A* target = scratch_.grads[row * kPatch + column];
#pragma unroll 1
    for (int channel = lane_index() >> bits, left = 1 << bits; left > 0; left -= kLoadsInFlight) {
      [[maybe_unused]] T halves[kLoadsInFlight];  // Too small for an asynchronous copy.
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const T* grad = source + min(channel + i * step, last) * shape_.bins();
        if constexpr (std::is_same_v<T, A>) {
          __pipeline_memcpy_async(target + channel + i * step, grad, sizeof(*grad));
        } else {
          halves[i] = *grad;
        }
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, channel += step) {
        if constexpr (!std::is_same_v<T, A>) target[channel] = to_acc_type(halves[i]);
      }
    }
    __pipeline_commit();
  }

  TRIOPS_DEVICE void add_patch(const RoiOverlap& overlap, const T* grads, int first_row, int rows,
                               int first_column, int columns) {
    __syncwarp();
    copy_grads(grads + (first_row * shape_.pooled_width + first_column), rows, columns);
    const unsigned weighted_rows =
        write_patch_weights(overlap.y, first_row, area_.y.begin, scratch_.y_weights);
    write_patch_weights(overlap.x, first_column, area_.x.begin, scratch_.x_weights);
    __pipeline_wait_prior(0);
    __syncwarp();

    if (columns > 2)
      return columns == 3 ? add_rows<3>(rows, weighted_rows) : add_rows<4>(rows, weighted_rows);
    return columns == 1 ? add_rows<1>(rows, weighted_rows) : add_rows<2>(rows, weighted_rows);
  }

  template <int kColumns>
  TRIOPS_DEVICE void add_rows(int rows, unsigned weighted_rows) {
#pragma unroll 1
    for (int row = 0; row < rows; ++row, weighted_rows >>= kTileSide) {
      A line[kTileSide] = {};
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        const A grad = scratch_.grads[row * kPatch + column][lane_index()];
        A weights[kTileSide];
        load_aligned<kTileSide>(scratch_.x_weights[column], weights);
#pragma unroll
        for (int x = 0; x < kTileSide; ++x) line[x] += weights[x] * grad;
      }
      sums_.add_line(line, scratch_.y_weights[row], weighted_rows);
    }
  }

  const Shape& shape_;
  const Area& area_;
  Scratch& scratch_;
  LaneSums<A, kTileSide> sums_;
};

template <typename T>
class ColumnTile {
 public:
  using A = Acc<T>;
  static constexpr TileShape kShape = kColumnTile;

  struct Scratch {
    A y_weights[kPatch][kTileSide];
    RoiOverlap overlaps[kWarpSize];
  };

  TRIOPS_DEVICE ColumnTile(const Shape& shape, const Area& area, Scratch& scratch)
      : shape_(shape), area_(area), scratch_(scratch) {}

  TRIOPS_DEVICE void add(const RoiOverlap& overlap, const T* grads) {
    const int x = area_.x.begin + lane_index();
    const Range columns = overlap.x.get_overlapping_bins({x, x + 1}, shape_.pooled_width);
    const Range rows{warp_broadcast(overlap.rows.begin), warp_broadcast(overlap.rows.end)};
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; row += kPatch) {
      const T* first = grads + row * shape_.pooled_width;
      if (rows.end - row > 2) {
        rows.end - row > 3 ? add_rows<4>(overlap, first, row, columns)
                           : add_rows<3>(overlap, first, row, columns);
      } else {
        rows.end - row > 1 ? add_rows<2>(overlap, first, row, columns)
                           : add_rows<1>(overlap, first, row, columns);
      }
    }
  }

  TRIOPS_DEVICE bool has_nan() const { return sums_.has_nan(); }

  TRIOPS_DEVICE void store(A* sums) const {
    sums_.store(sums + lane_index(), kShape.width, kShape.pitch);
  }

 private:
  static constexpr int kChannels = kShape.channels;

  template <int kRows>
  TRIOPS_DEVICE void add_rows(const RoiOverlap& overlap, const T* grads, int first_row,
                              Range columns) {
    A lines[kRows][kChannels] = {};
#pragma unroll 1
    for (int column = columns.begin; column < columns.end; ++column) {
      T values[kRows][kChannels] = {};
      const T* first = grads + column;
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel, first += shape_.bins()) {
        if (channel > 0 && channel >= area_.channels) break;
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          values[row][channel] = first[row * shape_.pooled_width];
      }
      const A weight = overlap.x.weight<A>(column, area_.x.begin + lane_index());
#pragma unroll
      for (int i = 0; i < kRows * kChannels; ++i)
        lines[i / kChannels][i % kChannels] +=
            weight * to_acc_type(values[i / kChannels][i % kChannels]);
    }
    __syncwarp();
    const unsigned weighted_rows =
        write_patch_weights(overlap.y, first_row, area_.y.begin, scratch_.y_weights);
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      sums_.add_line(lines[row], scratch_.y_weights[row], weighted_rows >> row * kTileSide);
  }

  const Shape& shape_;
  const Area& area_;
  Scratch& scratch_;
  LaneSums<A, kChannels> sums_;
};

}  // namespace triops::prroi
