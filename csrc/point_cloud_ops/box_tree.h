// Exact nearest neighbors through a bounding volume hierarchy, for the CPU and the GPU.
//
// A cloud is sorted along a Hilbert curve and cut into leaves. A complete binary tree holds their
// boxes: node 1 is the root, and node n has the children 2n and 2n + 1. The points of one leaf of
// the other cloud descend the tree together, as a packet. The order affects only the time.
#pragma once

#include <bit>

#include "point_cloud_ops/chamfer_math.h"

namespace triops::point_cloud {

// The position along the curve of a cell with `bits` bits on each axis (Skilling, 2004).
TRIOPS_INLINE uint32_t compute_hilbert_index(uint32_t* cell, int bits) {
  for (int bit = bits - 1; bit > 0; --bit) {
    const uint32_t lower_bits = (1U << bit) - 1;
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t reflects = 0U - (cell[axis] >> bit & 1U);
      const uint32_t exchanged = (cell[0] ^ cell[axis]) & lower_bits & ~reflects;
      cell[0] ^= (lower_bits & reflects) | exchanged;
      cell[axis] ^= exchanged;
    }
  }
  uint32_t gray_code = 0;
  for (int bit = bits - 1; bit >= 0; --bit) {
    for (int axis = 0; axis < 3; ++axis) gray_code = gray_code << 1U | (cell[axis] >> bit & 1U);
  }
  for (unsigned shift = 1; shift < 32; shift *= 2) gray_code ^= gray_code >> shift;
  return gray_code;
}

// Where most of a cloud lies.
template <typename A>
struct Frame {
  A center[3];
  A radius;
};

// From a sample without its extremes, so that an outlier doesn't put all other points in one cell.
template <typename A>
struct EstimateFrame {
  static constexpr int kSamples = 32;
  CloudView<A> view;
  Frame<A>* frames;

  TRIOPS_INLINE void operator()(int64_t cloud, int /*entry*/) const {
    const int64_t length = view.get_length(cloud);
    Box<A> extremes;
    Box<A> inner;  // Of the second lowest and second highest coordinates.
    for (int64_t sample = 0; sample < kSamples; ++sample) {
      const Point<A> point = view.load(cloud, static_cast<int>(sample * length / kSamples));
      if (!point.is_valid()) continue;
      for (int axis = 0; axis < 3; ++axis) {
        const A value = point.coordinates[axis];
        inner.low[axis] = min(inner.low[axis], max(extremes.low[axis], value));
        inner.high[axis] = max(inner.high[axis], min(extremes.high[axis], value));
      }
      extremes.extend(point.coordinates, point.coordinates, 0);
    }
    Frame<A> frame = make_frame(inner);
    if (frame.radius == 0) frame = make_frame(extremes);
    frames[cloud] = frame.radius > 0 ? frame : Frame<A>{{}, 1};
  }

  static TRIOPS_INLINE Frame<A> make_frame(const Box<A>& box) {
    Frame<A> frame{};
    for (int axis = 0; axis < 3; ++axis) {
      frame.center[axis] = box.low[axis] / 2 + box.high[axis] / 2;
      frame.radius = max(frame.radius, box.high[axis] / 2 - box.low[axis] / 2);
    }
    return frame;
  }
};

// Invalid points come last.
template <typename A>
struct HilbertKey {
  CloudView<A> view;
  const Frame<A>* frames;
  int bits;

  TRIOPS_INLINE uint32_t operator()(int64_t cloud, int index) const {
    const Point<A> point = view.load(cloud, index);
    if (!point.is_valid()) return 1U << 3 * bits;
    const auto half = static_cast<A>(1U << (bits - 1));
    uint32_t cell[3];
    for (int axis = 0; axis < 3; ++axis) {
      // All of space is compressed into (-1, 1), and the frame into half of that.
      const A offset = point.coordinates[axis] - frames[cloud].center[axis];
      const A position = (offset / (frames[cloud].radius + std::fabs(offset)) + 1) * half;
      cell[axis] = position > 0 ? static_cast<uint32_t>(min(position, 2 * half - 1)) : 0;
    }
    return compute_hilbert_index(cell, bits);
  }
};

template <typename A, int kLeafSize>
struct BoxTree {
  CloudView<A> view;
  int leaf_count;
  int first_leaf;    // The node of leaf 0, and a power of two.
  Point<A>* points;  // (batch_size, leaf_count, kLeafSize). Those past the cloud have kNoIndex.
  Box<A>* boxes;     // (batch_size, 2 * first_leaf)

  TRIOPS_INLINE Point<A>* get_leaf(int64_t cloud, int leaf) const {
    return points + (cloud * leaf_count + leaf) * kLeafSize;
  }

  TRIOPS_INLINE Box<A>* get_boxes(int64_t cloud) const { return boxes + cloud * 2 * first_leaf; }

  struct GatherPoints {
    BoxTree tree;
    const int32_t* order;

    TRIOPS_INLINE void operator()(int64_t cloud, int position) const {
      const CloudView<A>& source = tree.view;
      tree.get_leaf(cloud, 0)[position] =
          position < source.clouds.point_count
              ? source.load(cloud, order[source.get_offset(cloud, position)])
              : Point<A>{{quiet_nan<A>(), quiet_nan<A>(), quiet_nan<A>()}, kNoIndex};
    }
  };

  struct BoundLeaves {
    BoxTree tree;

    TRIOPS_INLINE void operator()(int64_t cloud, int leaf) const {
      Box<A> box;
      for (int i = 0; i < kLeafSize && leaf < tree.leaf_count; ++i) {
        const Point<A> point = tree.get_leaf(cloud, leaf)[i];
        if (point.is_valid()) box.extend(point.coordinates, point.coordinates, point.index);
      }
      tree.get_boxes(cloud)[tree.first_leaf + leaf] = box;
    }
  };

  // Computes the nodes just before the finished level that starts at `first_finished`.
  struct MergeBoxes {
    BoxTree tree;
    int first_finished;

    TRIOPS_INLINE void operator()(int64_t cloud, int entry) const {
      Box<A>* nodes = tree.get_boxes(cloud);
      const int node = first_finished - 1 - entry;
      int count = 2;
      while (node * count < first_finished) count *= 2;
      Box<A> box;
      for (int i = node * count; i < (node + 1) * count; ++i)
        box.extend(nodes[i].low, nodes[i].high, nodes[i].min_index);
      nodes[node] = box;
    }
  };

  template <DevicePrimitives Device>
  static BoxTree build(const ChamferParams& params, int side, const Device& device) {
    constexpr int kMaxBitsPerAxis = 10;
    constexpr int kBoxesPerMerge = 16;
    const CloudView<A> view{params.sides[side], params.skips_zero_sum};
    const int64_t batch_size = params.batch_size;
    const int point_count = view.clouds.point_count;
    const int leaf_count = ceil_div(point_count, kLeafSize);
    const auto first_leaf = static_cast<int>(std::bit_ceil(static_cast<unsigned>(leaf_count)));
    Context& context = device.context;
    const BoxTree tree{view, leaf_count, first_leaf,
                       context.allocate<Point<A>>(batch_size * leaf_count * kLeafSize),
                       context.allocate<Box<A>>(batch_size * 2 * first_leaf)};
    auto* frames = context.allocate<Frame<A>>(batch_size);
    if (point_count > 0) device.for_each(batch_size, 1, EstimateFrame<A>{view, frames});
    // About one cell for each point of a surface.
    const int bits =
        min<int>(std::bit_width(static_cast<unsigned>(point_count)) / 2 + 1, kMaxBitsPerAxis);
    const SortedEntries sorted =
        device.sort(batch_size, point_count, 3 * bits + 1, HilbertKey<A>{view, frames, bits});
    device.for_each(batch_size, leaf_count * kLeafSize, GatherPoints{tree, sorted.entries});
    device.for_each(batch_size, first_leaf, BoundLeaves{tree});
    for (int finished = first_leaf; finished > 1; finished /= kBoxesPerMerge) {
      device.for_each(batch_size, finished - max(finished / kBoxesPerMerge, 1),
                      MergeBoxes{tree, finished});
    }
    return tree;
  }

  // Calls packet.visit(leaf's points) for each leaf for which packet.may_improve(box) holds, those
  // near `pivot` first. All lanes of a GPU's packet take the same path.
#ifdef __NVCC__
#pragma nv_exec_check_disable  // `packet` may be for the device alone.
#endif
  template <typename Packet>
  TRIOPS_INLINE void search(int64_t cloud, const Point<A>& pivot, Packet& packet) const {
    // Clouds are padded with zeros at their ends. Without this bound, a zero at the center of a
    // shape would search much of its surface before it found the other cloud's zeros.
    if (view.clouds.point_count > 0) packet.compare(view.load(cloud, view.clouds.point_count - 1));
    const Box<A>* nodes = get_boxes(cloud);
    int node = 1;
    uint32_t pending = 0;  // Bit i: the sibling of the ancestor i levels up is still to be visited.
    while (true) {
      if (packet.may_improve(nodes[node])) {
        if (node < first_leaf) {
          node *= 2;
          if (get_priority(nodes[node + 1], pivot) < get_priority(nodes[node], pivot)) ++node;
          pending = pending << 1U | 1U;
          continue;
        }
        packet.visit(get_leaf(cloud, node - first_leaf));
      }
      if (pending == 0) return;
      for (; pending % 2 == 0; pending /= 2) node /= 2;
      node ^= 1;
      pending ^= 1U;
    }
  }

  // A point from the middle of a leaf whose first point is valid.
  static TRIOPS_INLINE Point<A> select_pivot(const Point<A>* leaf) {
    return leaf[leaf[kLeafSize / 2].is_valid() ? kLeafSize / 2 : 0];
  }

  // The distance to the box, and between boxes that both contain the pivot, to the center.
  static TRIOPS_INLINE A get_priority(const Box<A>& box, const Point<A>& pivot) {
    constexpr A kCenterWeight = A(1) / 1024;
    const A* xyz = pivot.coordinates;
    A priority = compute_distance<false>(box, xyz[0], xyz[1], xyz[2]).distance;
    for (int axis = 0; axis < 3; ++axis) {
      const A offset = box.low[axis] + box.high[axis] - 2 * xyz[axis];
      priority += kCenterWeight * offset * offset;
    }
    return priority;
  }
};

}  // namespace triops::point_cloud
