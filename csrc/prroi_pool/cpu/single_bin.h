// Pooling RoIs on a small map into one bin each on the CPU, and its feature gradient. With few RoIs
// or channels a transpose would take longer than the pooling, so a contiguous map is read in memory
// order.
#pragma once

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd_vector.h"
#include "common/exponential.h"
#include "prroi_pool/cpu/roi_groups.h"

namespace triops::prroi {

// Leaves out the RoIs that have no area.
template <typename T, typename A>
void pool_planes(const Params& params, const WeightTable<A, 1>& table, const T* features,
                 T* output) {
  const Shape& shape = params.shape;
  const auto pool = [&]<SimdLevel kLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
    using P = SimdVector<A, kLevel>;
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t roi = plane / shape.channels;
      const int64_t channel = plane % shape.channels;
      const Region region = table[roi].region;
      if (region.area() == 0) continue;
      const A* y_weights = table.y(roi).at(0, region.y.begin);
      P total = 0;
      for (int x = region.x.begin; x < region.x.end; x += P::kSize) {
        const int count = min(region.x.end - x, P::kSize);
        const T* source =
            features + params.map_offset(table[roi].box.image(), channel, region.y.begin, x);
        P column = 0;
        for (int y = 0; y < region.y.size(); ++y, source += shape.width) {
          prefetch_line(source, shape.pixels());
          column += y_weights[y] * (count == P::kSize ? P::load(source) : P::load(source, count));
        }
        total += column * P::load(table.x(roi).at(0, x), count);
      }
      output[plane] = from_acc_type<T>(reduce_lanes(total));
    }
  };
  parallel_tasks(shape.rois * shape.channels, shape.pixels() / 4, pool);
}

// The weight of each pixel in each RoI of a group, which all channels share: (RoIs, pitch).
template <typename A>
TRIOPS_INLINE void compute_weight_map(const Shape& shape, const WeightTable<A, 1>& table,
                                      const Group& group, int64_t pitch,
                                      AlignedVector<A>& weights) {
  weights.assign(group.rois.size() * pitch, A(0));
  A* plane = weights.data();
  for (const int64_t roi : group.rois) {
    const Region region = table[roi].region;
    const A* along_x = table.x(roi).at(0, region.x.begin);
    for (int y = region.y.begin; y < region.y.end; ++y) {
      const A along_y = *table.y(roi).at(0, y);
      A* row = plane + int64_t{y} * shape.width + region.x.begin;
      TRIOPS_SIMD
      for (int i = 0; i < region.x.size(); ++i) row[i] = along_y * along_x[i];
    }
    plane += pitch;
  }
}

// `groups` has the RoIs of each image.
template <typename T, typename A>
void scatter_planes(const Params& params, const WeightTable<A, 1>& table,
                    const std::vector<Group>& groups, const T* grad_output, T* grad_features) {
  const Shape& shape = params.shape;
  const int64_t pixels = shape.pixels();
  const int64_t pitch = round_up(pixels, kLanes);
  const auto scatter = [&]<SimdLevel kLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
    AlignedVector<A> weights;
    std::vector<A> grads;
    using P = SimdVector<A, kLevel>;
    for (int64_t plane = begin; plane < end; ++plane) {
      const Group& group = groups[plane / shape.channels];
      const int64_t channel = plane % shape.channels;
      if (plane == begin || channel == 0) compute_weight_map(shape, table, group, pitch, weights);
      grads.clear();
      for (const int64_t roi : group.rois)
        grads.push_back(to_acc_type(grad_output[roi * shape.channels + channel]));
      T* result = grad_features + plane * pixels;
      for (int64_t first = 0; first < pixels; first += P::kSize) {
        P sum = 0;
        const A* source = weights.data() + first;
        for (const A grad : grads) {
          // A gradient that isn't finite stays inside its box.
          const P weight = P::load(source);
          sum += select(P(0) < weight, grad * weight, P(0));
          source += pitch;
        }
        prefetch_line(result, first + 1024);
        first + P::kSize <= pixels ? sum.store(result + first)
                                   : sum.store(result + first, pixels - first);
      }
    }
  };
  parallel_tasks(shape.batch_size * shape.channels, pixels / 4, scatter);
}

}  // namespace triops::prroi
