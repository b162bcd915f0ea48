// The backward pass for rows of few channels. It sorts the points, of which there are far fewer
// than rows. A slab is a band of lines of one x plane, and a face is the part of a neighborhood in
// that plane. A warp adds several faces at once, all at the same neighbor. Two of those conflict
// only if their points share a cell, and such faces are summed first, so there are no atomics and
// the order is fixed.
//
// Grid: one warp for each slab. A slab with more than `heavy_bin_threshold` points is appended to
//   `heavy_slabs` instead, and the second kernel gives it a whole block.
// Block: a group of `units` lanes covers the channels of one face.
// Shared memory: for each warp, a queue of kQueuedFaces faces and then the slab's sums.
// Synchronization: warp barriers; in the second kernel, block barriers around the final sum.
// Preconditions: use_slab_kernel()'s limits, and the points sorted by sort_points().
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "cubic_feature_sampling/cuda/gradient_store.cuh"
#include "cubic_feature_sampling/cuda/slab_plan.h"
#include "cubic_feature_sampling/cuda/sorted_runs.cuh"

namespace triops::cubic {

struct BackwardSlabsArgs {
  Params params;
  SlabPlan plan;
  const int32_t* sorted_keys;
  int* heavy_slabs;     // A count, and then the slabs' indices.
  int64_t point_bytes;  // From one to the next.
  int64_t row_bytes;
  int64_t line_bytes;
  FastDivmod bands;
  FastDivmod planes;
  FastDivmod side;  // Of a neighborhood.
  FastDivmod line_cells;
  FastDivmod units;
  FastDivmod per_step;  // Faces that a warp's lanes cover.
};

// The part of a point's neighborhood that has the slab's x.
struct alignas(kVectorBytes) Face {
  int64_t bytes;  // To its first row, in its cloud.
  int16_t y;      // Of its first vertex, from the slab's.
  int16_t z;
  int cell;
};
static_assert(sizeof(Face) * kQueuedFaces == kFacesBytes);

template <typename T, int kPack>
class Slab {
 public:
  TRIOPS_DEVICE Slab(const BackwardSlabsArgs& args, int index, const T* grad_rows)
      : args_(args),
        params_(args.params),
        plan_(args.plan),
        cloud_(args.planes.quotient(args.bands.quotient(index))),
        x_(args.planes.remainder(args.bands.quotient(index))),
        y_(args.bands.remainder(index) * plan_.lines),
        lines_(min(params_.shape.grid_size[1] - y_, plan_.lines)),
        faces_(get_dynamic_smem<Face>(warp_index() * plan_.warp_bytes)),
        group_index_(args.units.quotient(lane_index())),
        unit_(args.units.remainder(lane_index())),
        own_channel_(grad_rows + cloud_ * params_.strides.cloud +
                     unit_ * kPack * params_.strides.channel) {}

  // Those in the first 32 runs, with some that miss the slab.
  TRIOPS_DEVICE int sample_points() const {
    return warp_all_reduce_sum(run_at(lane_index()).length);
  }

  TRIOPS_DEVICE void add_points(int split_index, int split_count) {
    auto* vectors = reinterpret_cast<uint4*>(sums());
#pragma unroll 2
    for (int i = lane_index(); i < (plan_.warp_bytes - kFacesBytes) / kVectorBytes; i += kWarpSize)
      vectors[i] = uint4{};

    const FastDivmod& side = args_.side;
    unsigned queued = 0;
    const auto take = [&](const SortedItem& point, bool exists) {
      const int cell = point.key_from(first_cell(side.remainder(point.run)));
      const bool is_in_slab = exists && cell < cells();
      const unsigned ballot = __ballot_sync(kFullWarp, is_in_slab);
      if (is_in_slab)
        faces_[(queued + count_lower_lanes(ballot)) % kQueuedFaces] = make_face(point, cell);
      const unsigned half = queued & kWarpSize;
      queued += __popc(ballot);
      if ((queued & kWarpSize) != half) add_faces(faces_ + half, kWarpSize);
    };
    for_each_item(
        0, plan_.runs, split_index, split_count, [&](int run) { return run_at(run); },
        [&](int run) {
          return plan_.sort_layout.get_segment_keys(args_.sorted_keys, cloud_, side.quotient(run));
        },
        take);
    if (queued % kWarpSize != 0) add_faces(faces_ + (queued & kWarpSize), queued % kWarpSize);
  }

  // Adds up the sums of the warps that share the slab, and writes this warp's share of the result.
  template <typename Split>
  TRIOPS_DEVICE void write(int split_index, Split split_count, T* grad_grid) const {
    const bool channels_last = params_.channels_last;
    const int64_t vertices = params_.shape.vertices();
    const int pitch = plan_.warp_bytes / static_cast<int>(sizeof(Sum));
#pragma unroll 1
    for (int unit = 0; unit < (channels_last ? 1 : plan_.units); ++unit) {
      const Sum* first = sums() - split_index * pitch + unit * plan_.unit_pitch;
      T* result = grad_grid + grid_offset() + unit * kPack * vertices;
#pragma unroll 2
      for (int i = split_index * kWarpSize + lane_index(); i < length();
           i += split_count * kWarpSize) {
        Sum sum = first[i];
#pragma unroll 4
        for (int other = 1; other < split_count; ++other) sum += first[other * pitch + i];
        store_sums(sum, channels_last, vertices, result + i * (channels_last ? kPack : 1));
      }
    }
  }

  TRIOPS_DEVICE void write_zeros(T* grad_grid) const {
    clear_vertices(params_, grad_grid + grid_offset(), lines_ * params_.shape.grid_size[2],
                   plan_.units * kPack, 0, 1);
  }

 private:
  using Sum = AlignedArray<Acc<T>, kPack>;
  using Word = Bits<AlignedArray<T, kPack>>;

  // Two by two rows of a face, in one lane's channels.
  struct Quad {
    Word rows[4];
    int smem_index;
    unsigned inside;  // A bit for each row.
  };

  TRIOPS_DEVICE Sum* sums() const { return reinterpret_cast<Sum*>(faces_ + kQueuedFaces); }

  // Of the sums that lie together in the gradient.
  TRIOPS_DEVICE int length() const {
    return lines_ * params_.shape.grid_size[2] * plan_.vertex_pitch;
  }

  TRIOPS_DEVICE int64_t grid_offset() const {
    const int* grid_size = params_.shape.grid_size;
    return params_.grid_offset(cloud_, 0, (x_ * grid_size[1] + y_) * grid_size[2]);
  }

  // The cells whose face at one step along x meets the slab are consecutive.
  TRIOPS_DEVICE int cells() const {
    return (lines_ + args_.side.value() - 1) * args_.line_cells.value();
  }

  TRIOPS_DEVICE int first_cell(int step) const {
    const int plane = x_ + args_.side.value() - 1 - step;
    const auto lines = static_cast<int>(get_cells_along(params_.shape, 1));
    return (plane * lines + y_) * args_.line_cells.value();
  }

  TRIOPS_DEVICE Run run_at(int run) const {
    if (run >= plan_.runs) return {0, 0};
    const SortLayout& sort_layout = plan_.sort_layout;
    const uint16_t* starts =
        sort_layout.get_bin_starts(args_.sorted_keys, cloud_, args_.side.quotient(run));
    const int first = first_cell(args_.side.remainder(run));
    const int begin = starts[first >> sort_layout.bin_bits];
    return {begin, starts[((first + cells() - 1) >> sort_layout.bin_bits) + 1] - begin};
  }

  TRIOPS_DEVICE Face make_face(const SortedItem& item, int cell) const {
    const int side = args_.side.value();
    const int point = args_.side.quotient(item.run) * kSegment + item.index_in_segment();
    const int neighbor = args_.side.remainder(item.run) * side * side;
    return {point * args_.point_bytes + neighbor * args_.row_bytes,
            static_cast<int16_t>(args_.line_cells.quotient(cell) - side + 1),
            static_cast<int16_t>(args_.line_cells.remainder(cell) - side + 1), cell};
  }

  // For this lane's face, among those of its cell that are added at once: twice the lanes from its
  // lane group to the next one's, if there is one, and one more if it is the first.
  TRIOPS_DEVICE int link(int cell, int count) const {
    const unsigned peers = match_lanes(cell, plan_.cell_bits) & kFullWarp >> (kWarpSize - count);
    const int group_index = args_.per_step.remainder(lane_index());
    const int lookahead = __ffs(static_cast<int>(peers >> lane_index() >> 1U));
    const bool is_first = (peers & ((1U << lane_index()) - 1)) >> (lane_index() - group_index) == 0;
    return (group_index + lookahead < args_.per_step.value() ? 2 * lookahead * plan_.units : 0) +
           is_first;
  }

  TRIOPS_DEVICE void add_faces(const Face* faces, int count) {
    constexpr int kLoadsInFlight = sizeof(Word) > 4 ? 2 : 4;
    __syncwarp();
    const int own_link = link(faces[lane_index()].cell, count);
    const int side = args_.side.value();
    const int per_step = args_.per_step.value();
#pragma unroll 1
    for (int y = 0, z = 0; y < side; z = z + 2 < side ? z + 2 : 0, y += z == 0 ? 2 : 0) {
      const char* base_pointer =
          reinterpret_cast<const char*>(own_channel_) + y * args_.line_bytes + z * args_.row_bytes;
#pragma unroll 1
      for (int first = 0; first < count; first += kLoadsInFlight * per_step) {
        Quad quads[kLoadsInFlight] = {};
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          if (first + i * per_step >= count) break;
          const int face = first + i * per_step + group_index_;
          if (group_index_ < per_step && face < count)
            load(faces + face, y, z, base_pointer, quads[i]);
        }
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          if (first + i * per_step >= count) break;
          const int face_link =
              __shfl_sync(kFullWarp, own_link, first + i * per_step + group_index_);
          add(quads[i], quads[i].inside != 0 ? face_link : 0);
        }
      }
    }
  }

  // `base_pointer` is where the quad at (y, z) would start in a face at the start of the cloud.
  TRIOPS_DEVICE void load(const Face* face_pointer, int y, int z, const char* base_pointer,
                          Quad& quad) const {
    const auto face = bit_cast<Face>(load_vector<uint32_t>(face_pointer));
    const int depth = params_.shape.grid_size[2];
    quad.smem_index =
        ((face.y + y) * depth + face.z + z) * plan_.vertex_pitch + unit_ * plan_.unit_pitch;
    const auto two_below = [](unsigned first, unsigned end, unsigned one, unsigned other) {
      return (first < end ? one : 0) | (first + 1 < end ? other : 0);
    };
    quad.inside = two_below(face.y + y, lines_, 0b0011, 0b1100) &
                  two_below(face.z + z, depth, 0b0101, 0b1010);
    if (quad.inside == 0) return;
    // Rows outside the slab too, because that takes fewer instructions. No sum gets them.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const char* row =
          base_pointer + face.bytes + i / 2 * args_.line_bytes + i % 2 * args_.row_bytes;
      quad.rows[i] = __ldg(reinterpret_cast<const Word*>(row));
    }
  }

  TRIOPS_DEVICE void add(const Quad& quad, int link) const {
    Sum values[4];
#pragma unroll
    for (int i = 0; i < 4 * kPack; ++i) {
      const auto row = bit_cast<AlignedArray<T, kPack>>(quad.rows[i / kPack]);
      values[i / kPack].values[i % kPack] = to_acc_type(row.values[i % kPack]);
    }
    // Pointer jumping: each iteration doubles the faces of its cell that a lane has summed.
#pragma unroll 1
    for (int distance = link >> 1; __any_sync(kFullWarp, distance != 0);) {
      const int next = lane_index() + distance;
#pragma unroll
      for (int i = 0; i < 4 * kPack; ++i) {
        Acc<T>& value = values[i / kPack].values[i % kPack];
        const Acc<T> other = __shfl_sync(kFullWarp, value, next);
        if (distance != 0) value += other;
      }
      const int further = __shfl_sync(kFullWarp, distance, next);
      distance = further != 0 ? distance + further : 0;
    }
    const unsigned adds = (link & 1) != 0 ? quad.inside : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((adds >> i & 1U) != 0) {
        Sum& sum = sums()[quad.smem_index +
                          (i / 2 * params_.shape.grid_size[2] + i % 2) * plan_.vertex_pitch];
        values[i] += sum;
        sum = values[i];
      }
      __syncwarp();
    }
  }

  const BackwardSlabsArgs& args_;
  const Params& params_;
  const SlabPlan& plan_;
  int cloud_;
  int x_;
  int y_;
  int lines_;
  Face* faces_;
  int group_index_;
  int unit_;
  const T* own_channel_;
};

template <typename T, int kPack>
__global__ void __launch_bounds__(kSlabWarps* kWarpSize, kResidentSlabs / kSlabWarps)
    cubic_backward_slabs_kernel(const TRIOPS_GRID_CONSTANT BackwardSlabsArgs args,
                                const T* __restrict__ grad_rows, T* __restrict__ grad_grid) {
  const SlabPlan& plan = args.plan;
  const int index = static_cast<int>(blockIdx.x) * kSlabWarps + warp_broadcast(warp_index());
  if (index >= plan.slabs) return;
  Slab<T, kPack> slab(args, index, grad_rows);
  const int points = warp_broadcast(slab.sample_points());
  if (points == 0 && plan.runs <= kWarpSize) return slab.write_zeros(grad_grid);
  if (points > plan.heavy_bin_threshold) {
    if (lane_index() == 0) args.heavy_slabs[1 + atomicAdd(args.heavy_slabs, 1)] = index;
    return;
  }
  slab.add_points(0, 1);
  __syncwarp();
  slab.write(0, std::integral_constant<int, 1>{}, grad_grid);
}

template <typename T, int kPack>
__global__ void __launch_bounds__(kMaxSplit* kWarpSize, kResidentSlabs / kMaxSplit)
    cubic_backward_heavy_slabs_kernel(const TRIOPS_GRID_CONSTANT BackwardSlabsArgs args,
                                      const T* __restrict__ grad_rows, T* __restrict__ grad_grid) {
  const int split_index = warp_broadcast(warp_index());
#pragma unroll 1
  for (unsigned i = blockIdx.x; i < args.heavy_slabs[0]; i += gridDim.x) {
    Slab<T, kPack> slab(args, args.heavy_slabs[1 + i], grad_rows);
    slab.add_points(split_index, block_warps());
    __syncthreads();
    slab.write(split_index, block_warps(), grad_grid);
    __syncthreads();
  }
}

// With the widest pack, up to kPack, that the rows allow.
template <typename T, int kPack>
void launch_slab_kernels_for(const Params& params, const void* grad_rows, void* grad_grid,
                             Context& context) {
  if constexpr (kPack > 1) {
    if (!has_aligned_rows(params, grad_rows, kPack * sizeof(T)))
      return launch_slab_kernels_for<T, kPack / 2>(params, grad_rows, grad_grid, context);
  }
  const Shape& shape = params.shape;
  const SlabPlan plan = plan_slabs(params, kPack, get_device_limits(context));
  const int64_t sorted_keys = shape.batch_size * plan.sort_layout.cloud_words();
  const SortArgs sort(plan.sort_layout, shape.batch_size,
                      context.allocate<int32_t>(sorted_keys + 1 + plan.slabs), nullptr);
  const int64_t row_bytes = params.strides.neighbor * int64_t{sizeof(T)};
  const BackwardSlabsArgs arguments{.params = params,
                                    .plan = plan,
                                    .sorted_keys = sort.sorted_keys,
                                    .heavy_slabs = sort.sorted_keys + sorted_keys,
                                    .point_bytes = params.strides.point * int64_t{sizeof(T)},
                                    .row_bytes = row_bytes,
                                    .line_bytes = 2 * shape.neighborhood_size * row_bytes,
                                    .bands = FastDivmod(plan.bands),
                                    .planes = FastDivmod(shape.grid_size[0]),
                                    .side = FastDivmod(2 * shape.neighborhood_size),
                                    .line_cells = FastDivmod(get_cells_along(shape, 2)),
                                    .units = FastDivmod(plan.units),
                                    .per_step = FastDivmod(kWarpSize / plan.units)};
  const auto blocks_of = [&](int64_t blocks, int warps) {
    return LaunchShape{blocks, warps * kWarpSize, warps * plan.warp_bytes};
  };
  const auto* rows = static_cast<const T*>(grad_rows);
  auto* result = static_cast<T*>(grad_grid);
  sort_points(Locator(params), sort, arguments.heavy_slabs, context);
  launch<cubic_backward_slabs_kernel<T, kPack>>(
      context, blocks_of(ceil_div<int64_t>(plan.slabs, kSlabWarps), kSlabWarps), arguments, rows,
      result);
  launch<cubic_backward_heavy_slabs_kernel<T, kPack>>(
      context, blocks_of(plan.heavy_slab_blocks, plan.heavy_slab_warps), arguments, rows, result);
}

inline void launch_backward_slabs_kernel(const Params& params, const void* grad_rows,
                                         void* grad_grid, Context& context) {
  dispatch_dtype(params.dtype, [&]<typename T>() {
    launch_slab_kernels_for<T, kSlabPackBytes / sizeof(T)>(params, grad_rows, grad_grid, context);
  });
}

}  // namespace triops::cubic
