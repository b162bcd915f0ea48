// Pooling and the RoIs' gradient on the CPU for large bins, which fill SIMD vectors along the map's
// rows with no transpose. A line is a run of one row: of one channel, or of all channels if they
// are innermost.
#pragma once

#include <algorithm>

#include "common/cpu/convert.h"
#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd_vector.h"
#include "prroi_pool/cpu/heuristics.h"

namespace triops::prroi {

// The weighted row sums of one band of one bin row of one plane: kWeightComponents lines.
template <typename T, int kWeightComponents, SimdLevel kLevel>
class BandSums {
 public:
  using A = Acc<T>;
  using P = SimdVector<A, kLevel>;

  BandSums(const Params& params, const LinePlan& plan) : params_(params), plan_(plan) {}

  TRIOPS_INLINE void reduce_rows(const T* plane, const AxisWeights<A>& y, int row, Range rows,
                                 Range span) {
    left_ = span.begin;
    const int64_t count = span.size() * plan_.depth;
    pitch_ = round_up(count, kLanes);
    if (static_cast<int64_t>(lines_.size()) < kWeightComponents * pitch_)
      lines_.resize(kWeightComponents * pitch_);
    A* lines = lines_.data();
    plane += span.begin * plan_.depth;
    for (int k = 0; k < kWeightComponents && rows.size() <= 0; ++k)
      std::fill_n(lines + k * pitch_, count, A(0));
    // The hardware prefetcher follows only long rows, so a small band prefetches the next plane.
    const bool is_small_band = plan_.planes > 1 && rows.size() * count <= 4096;
    const int64_t prefetch_distance = is_small_band ? params_.shape.pixels() : kTaps * plan_.row;
    // Short rows are not streams, so they are all taken at once.
    const int max_taps = count <= int64_t{2} * kLanes ? max(rows.size(), 1) : kTaps;
    for (int top = rows.begin; top < rows.end; top += max_taps) {
      const int taps = min(rows.end - top, max_taps);
      const A* weights = y.at(row, top);
      const auto add_rows = [&](int64_t i, const auto& load) TRIOPS_LAMBDA_INLINE {
        P sums[kWeightComponents];
        for (int k = 0; k < kWeightComponents; ++k)
          sums[k] = top == rows.begin ? P(0) : P::load(lines + k * pitch_ + i);
        const T* source = plane + top * plan_.row + i;
        for (int tap = 0; tap < taps; ++tap, source += plan_.row) {
          prefetch_line(source, prefetch_distance);
          const P values = load(source);
          for (int k = 0; k < kWeightComponents; ++k)
            sums[k] += weights[k * y.stride + tap] * values;
        }
        for (int k = 0; k < kWeightComponents; ++k) sums[k].store(lines + k * pitch_ + i);
      };
      int64_t i = 0;
      for (; i + P::kSize <= count; i += P::kSize)
        add_rows(i, [](const T* source) TRIOPS_LAMBDA_INLINE { return P::load(source); });
      if (i < count)
        add_rows(i,
                 [&](const T* source) TRIOPS_LAMBDA_INLINE { return P::load(source, count - i); });
    }
  }

  // Calls body(row_sums, x_weights), each kWeightComponents vectors, across one bin. The lanes are
  // `channels` channels if those are innermost, and otherwise pixels. Unused lanes have zero sums.
  template <typename Body>
  TRIOPS_INLINE void for_each_bin_vector(const AxisWeights<A>& x, int column, int64_t first_channel,
                                         int64_t channels, const Body& body) const {
    const Range pixels = x.pixels[column];
    const int step = params_.channels_last ? 1 : P::kSize;
    for (int at = pixels.begin; at < pixels.end; at += step) {
      const int64_t count = params_.channels_last ? channels : min(pixels.end - at, P::kSize);
      P row_sums[kWeightComponents];
      P weights[kWeightComponents];
      for (int k = 0; k < kWeightComponents; ++k) {
        row_sums[k] =
            P::load(&lines_[k * pitch_ + (at - left_) * plan_.depth + first_channel], count);
        const A* weight = x.at(column, at) + k * x.stride;
        weights[k] = params_.channels_last ? P(*weight) : P::load(weight, count);
      }
      body(row_sums, weights);
    }
  }

 private:
  static constexpr int kTaps = 8;  // Rows that are streamed at once.

  const Params& params_;
  LinePlan plan_;
  int64_t pitch_ = 0;
  int left_ = 0;
  AlignedVector<A> lines_;
};

struct Band {
  int64_t index;   // Over (RoIs, planes, bin rows, bands).
  int64_t number;  // In its bin row.
  int64_t roi;
  int64_t pooled_offset;  // Of its first bin.
};

// Calls body(band, its BandSums) for each band of each RoI that has an area.
template <typename T, typename A, int kWeightComponents, typename Body>
void for_each_band(const Params& params, const WeightTable<A, kWeightComponents>& table,
                   const LinePlan& plan, const T* features, const Body& body) {
  const Shape& shape = params.shape;
  const int64_t bands = plan.bands;
  const auto task = [&]<SimdLevel kLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
    BandSums<T, kWeightComponents, kLevel> sums(params, plan);
    // Counters, because dividing each index would take a tenth of a small RoI's time.
    int64_t roi = begin / bands / shape.pooled_height / plan.planes;
    int64_t plane = begin / bands / shape.pooled_height % plan.planes;
    auto row = static_cast<int>(begin / bands % shape.pooled_height);
    int64_t band = begin % bands;
    const auto advance = [&]() TRIOPS_LAMBDA_INLINE {
      if (++band < bands) return;
      band = 0;
      if (++row < shape.pooled_height) return;
      row = 0;
      if (++plane < plan.planes) return;
      plane = 0;
      ++roi;
    };
    for (int64_t index = begin; index < end; ++index, advance()) {
      const auto& entry = table[roi];
      if (entry.region.area() == 0) continue;
      const AxisWeights<A> y = table.y(roi);
      sums.reduce_rows(features + params.map_offset(entry.box.image(), plane, 0, 0), y, row,
                       get_band_rows(y.pixels[row], band, bands), entry.region.x);
      body(Band{index, band, roi,
                params.pooled_offset(roi, plane) + int64_t{row} * shape.pooled_width},
           sums);
    }
  };
  parallel_tasks(shape.rois * plan.planes * shape.pooled_height * bands, plan.cost, task);
}

// Leaves out the RoIs that have no area.
template <typename T, typename A>
void pool_lines(const Params& params, const WeightTable<A, 1>& table, const LinePlan& plan,
                const T* features, T* output) {
  const Shape& shape = params.shape;
  const int64_t outputs = params.pooled_offset(shape.rois, 0);
  std::vector<A> partials(plan.bands > 1 ? plan.bands * outputs : 0);
  const auto pool = [&](const Band& band, const auto& sums) TRIOPS_LAMBDA_INLINE {
    using P = typename std::decay_t<decltype(sums)>::P;
    for (int column = 0; column < shape.pooled_width; ++column) {
      for (int64_t channel = 0; channel < plan.depth; channel += P::kSize) {
        const auto count = min<int64_t>(plan.depth - channel, P::kSize);
        P total = 0;
        const auto add = [&](const P* row_sums, const P* weights)
                             TRIOPS_LAMBDA_INLINE { total += weights[0] * row_sums[0]; };
        sums.for_each_bin_vector(table.x(band.roi), column, channel, count, add);
        A lanes[P::kSize];
        total.store(lanes);
        if (!params.channels_last) lanes[0] = reduce_lanes(total);
        for (int64_t i = 0; i < count; ++i) {
          const int64_t index = band.pooled_offset + (channel + i) * shape.bins() + column;
          if (plan.bands == 1) {
            output[index] = from_acc_type<T>(lanes[i]);
          } else {
            partials[band.number * outputs + index] = lanes[i];
          }
        }
      }
    }
  };
  for_each_band(params, table, plan, features, pool);
  if (plan.bands == 1) return;
  for (int64_t band = 1; band < plan.bands; ++band) {
    for (int64_t i = 0; i < outputs; ++i) partials[i] += partials[band * outputs + i];
  }
  for (int64_t roi = 0; roi < shape.rois; ++roi) {
    if (table[roi].region.area() == 0) continue;
    const int64_t first = params.pooled_offset(roi, 0);
    convert_run(&partials[first], output + first, outputs / shape.rois);
  }
}

// The boxes' gradient in pixels, as parts to be added up: (RoIs, parts, kRoiColumns).
template <typename T, typename A>
std::vector<double> compute_roi_gradient_lines(const Params& params,
                                               const WeightTable<A, kWeightAndDerivatives>& table,
                                               const LinePlan& plan, const T* features,
                                               const T* grad_output) {
  const Shape& shape = params.shape;
  std::vector<double> partials(shape.rois * plan.planes * shape.pooled_height * plan.bands *
                               kRoiColumns);
  const auto accumulate_roi_gradient = [&](const Band& band,
                                           const auto& sums) TRIOPS_LAMBDA_INLINE {
    using P = typename std::decay_t<decltype(sums)>::P;
    P corners[4] = {0, 0, 0, 0};
    for (int column = 0; column < shape.pooled_width; ++column) {
      for (int64_t channel = 0; channel < plan.depth; channel += P::kSize) {
        const auto count = min<int64_t>(plan.depth - channel, P::kSize);
        A lanes[P::kSize] = {};
        for (int64_t i = 0; i < count; ++i)
          lanes[i] =
              to_acc_type(grad_output[band.pooled_offset + (channel + i) * shape.bins() + column]);
        const P grad = params.channels_last ? P::load(lanes) : P(lanes[0]);
        const auto add = [&](const P* row_sums, const P* weights) TRIOPS_LAMBDA_INLINE {
          accumulate_corner_gradients(grad * row_sums[0], grad * row_sums[1], grad * row_sums[2],
                                      weights, 1, corners[0], corners[1], corners[2], corners[3]);
        };
        sums.for_each_bin_vector(table.x(band.roi), column, channel, count, add);
      }
    }
    for (int k = 0; k < 4; ++k)
      partials[band.index * kRoiColumns + 1 + k] = reduce_lanes(corners[k]);
  };
  for_each_band(params, table, plan, features, accumulate_roi_gradient);
  return partials;
}

}  // namespace triops::prroi
