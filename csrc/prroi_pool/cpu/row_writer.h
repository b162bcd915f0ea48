// The feature gradient on the CPU for large bins, row by row with no transpose.
#pragma once

#include <algorithm>

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd_vector.h"
#include "prroi_pool/cpu/heuristics.h"

namespace triops::prroi {

// One thread's sums for some whole rows of a plane of the feature gradient.
template <typename T, SimdLevel kLevel>
class RowSums {
 public:
  using A = Acc<T>;
  using P = SimdVector<A, kLevel>;

  RowSums(const Params& params, const LinePlan& plan)
      : shape_(params.shape), plan_(plan), grads_(plan_.depth) {}

  // Only `columns`, which must cover the RoIs to be added, take scratch memory.
  TRIOPS_INLINE void start(Range rows, Range columns) {
    rows_ = rows;
    // Nearly whole rows are taken whole, which saves clearing the result.
    columns_ = 2 * columns.size() >= shape_.width ? Range{0, shape_.width} : columns;
    pitch_ = round_up(columns_.size() * plan_.depth, P::kSize);
    line_.assign(pitch_, A(0));
    sums_.resize(rows.size() * pitch_);
    std::fill(sums_.begin(), sums_.end(), A(0));
  }

  // `grads` starts at the plane's first channel.
  TRIOPS_INLINE void add(const WeightTable<A, 1>& table, int64_t roi, const T* grads) {
    const AxisWeights<A> y = table.y(roi);
    // Whole vectors, because a scalar remainder would take longer than a small RoI's row.
    const Range span = table[roi].region.x;
    const int64_t first = (span.begin - columns_.begin) * plan_.depth / P::kSize * P::kSize;
    const int64_t end = (span.end - columns_.begin) * plan_.depth;
    A* line = line_.data();
    for (int row = 0; row < shape_.pooled_height; ++row) {
      const Range reached{max(y.pixels[row].begin, rows_.begin), min(y.pixels[row].end, rows_.end)};
      if (reached.size() <= 0) continue;
      for (int column = 0; column < shape_.pooled_width; ++column)
        accumulate_bin(table.x(roi), column, grads + row * shape_.pooled_width + column);
      const A* weights = y.at(row, reached.begin);
      A* sums = &sums_[(reached.begin - rows_.begin) * pitch_];
      const int64_t pitch = pitch_;
      for (int i = 0; i < reached.size(); ++i, sums += pitch) {
        const P weight = weights[i];
        for (int64_t at = first; at < end; at += P::kSize)
          (P::load(sums + at) + weight * P::load(line + at)).store(sums + at);
      }
      for (int64_t at = first; at < end; at += P::kSize) P(0).store(line + at);
    }
  }

  TRIOPS_INLINE void write(T* result) const {
    const int64_t count = columns_.size() * plan_.depth;
    const int64_t whole = count / P::kSize * P::kSize;
    if (count < plan_.row) std::fill_n(result, rows_.size() * plan_.row, T{});
    result += columns_.begin * plan_.depth;
    const A* sums = sums_.data();
    for (int64_t row = 0; row < rows_.size(); ++row, sums += pitch_, result += plan_.row) {
      for (int64_t at = 0; at < whole; at += P::kSize) P::load(sums + at).store(result + at);
      if (whole < count) P::load(sums + whole).store(result + whole, count - whole);
    }
  }

 private:
  static TRIOPS_INLINE void accumulate_scaled(A factor, const A* values, int64_t count, A* sums) {
    TRIOPS_SIMD
    for (int64_t i = 0; i < count; ++i) sums[i] += factor * values[i];
  }

  TRIOPS_INLINE void accumulate_bin(const AxisWeights<A>& x, int column, const T* grads) {
    const Range pixels = x.pixels[column];
    const int64_t depth = plan_.depth;
    if (depth == 1)
      return accumulate_scaled(to_acc_type(*grads), x.at(column, pixels.begin), pixels.size(),
                               line_.data() + (pixels.begin - columns_.begin));
    for (int64_t i = 0; i < depth; ++i) grads_[i] = to_acc_type(grads[i * shape_.bins()]);
    for (int at = pixels.begin; at < pixels.end; ++at)
      accumulate_scaled(*x.at(column, at), grads_.data(), depth,
                        &line_[(at - columns_.begin) * depth]);
  }

  Shape shape_;
  LinePlan plan_;
  Range rows_{};
  Range columns_{};
  int64_t pitch_ = 0;
  AlignedVector<A> grads_;  // Of one bin.
  AlignedVector<A> line_;   // Of one bin row, and zero between them.
  AlignedVector<A> sums_;
};

// `groups` has the RoIs of each image.
template <typename T, typename A>
void scatter_lines(const Params& params, const WeightTable<A, 1>& table, const LinePlan& plan,
                   const std::vector<Group>& groups, const T* grad_output, T* grad_features) {
  const Shape& shape = params.shape;
  const int64_t bands = plan.bands;
  const auto task = [&]<SimdLevel kLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
    RowSums<T, kLevel> sums(params, plan);
    for (int64_t index = begin; index < end; ++index) {
      const Group& group = groups[index / bands / plan.planes];
      const int64_t plane = index / bands % plan.planes;
      const Range rows = get_band_rows({0, shape.height}, index % bands, bands);
      sums.start(rows, group.region.x);
      for (const int64_t roi : group.rois)
        sums.add(table, roi, grad_output + params.pooled_offset(roi, plane));
      sums.write(grad_features + params.map_offset(group.image, plane, rows.begin, 0));
    }
  };
  parallel_tasks(shape.batch_size * plan.planes * bands, plan.cost, task);
}

}  // namespace triops::prroi
