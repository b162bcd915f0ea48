// Activated batch norm with no reduction: in eval mode, and with statistics gathered from several
// ranks.
//
// Grid: the first `statistics_block_count` blocks write the statistics or the parameters'
//   gradients, one channel per thread. The others take consecutive ranges of 16-byte vectors.
// Block: a thread loads up to kMaxElementwiseSteps vectors into registers. With kNhwc they are
//   whole periods apart, so their channels are the same, and it repeats that for `rounds`.
// Shared memory: PlaneTable, the coefficients of the planes that the block touches.
// Synchronization: one block barrier, after the table is filled.
// Preconditions: !params.reduces().
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "inplace_abn/cuda/element_access.cuh"
#include "inplace_abn/cuda/elementwise_plan.h"
#include "inplace_abn/cuda/kernel_utils.cuh"

namespace triops::abn {

template <typename T>
struct ElementwiseArgs {
  ElementwisePlan plan;
  int statistics_block_count;
  int64_t elements;
  int64_t whole_vectors;  // Those that can be moved in one access.
  FastDivmod width;
  FastDivmod chunks;
  FastDivmod inner;
  FastDivmod channels;
  ActivationParams<Acc<T>> activation_params;
  ReluMaskLayout mask_layout;
  Params params;
  ReductionConstants constants;
};

// The coefficients of the planes that a block touches, in shared memory.
template <typename T>
class PlaneTable {
 public:
  using Entry = Coefficients<Acc<T>>;

  // The padding puts the entries of adjacent threads in different banks.
  static TRIOPS_INLINE unsigned get_padded_index(unsigned plane) {
    return plane + plane / Vec128<T>::kSize;
  }

  // `first` is the index of the block's first element, or of one a whole number of rows before it.
  TRIOPS_DEVICE PlaneTable(const ElementwiseArgs<T>& args, int64_t first) : args_(args) {
    const Shape& shape = args.params.shape;
    if (args.elements <= 1 << 30) {
      first_channel_ = args.channels.remainder(args.inner.quotient(static_cast<int>(first)));
      skipped_ = args.inner.remainder(static_cast<int>(first));
      return;
    }
    // The divisor is clamped, so a longer plane is taken to start that far before its end.
    const int inner = args.inner.value();
    first_channel_ = first / shape.inner % shape.channels;
    skipped_ = inner - static_cast<int>(min<int64_t>(shape.inner - first % shape.inner, inner));
  }

  TRIOPS_DEVICE int64_t channel(int plane) const {
    const int64_t past = first_channel_ + plane - args_.params.shape.channels;
    return past < 0 ? first_channel_ + plane : args_.channels.remainder(static_cast<int>(past));
  }

  // Of the element that comes `offset` after the block's first.
  TRIOPS_DEVICE int plane(int offset) const { return args_.inner.quotient(skipped_ + offset); }

  TRIOPS_DEVICE int left_in_plane(int offset) const {
    return args_.inner.value() - args_.inner.remainder(skipped_ + offset);
  }

  TRIOPS_DEVICE Entry& operator[](int plane) const {
    return get_dynamic_smem<Entry>()[get_padded_index(plane)];
  }

 private:
  const ElementwiseArgs<T>& args_;
  int64_t first_channel_;
  int skipped_;  // Elements of the first plane that come before the block's.
};

template <typename T, Pass kPass>
TRIOPS_DEVICE Channel<Acc<T>> compute_coefficients(const ElementwiseArgs<T>& args, int64_t index,
                                                   bool write_statistics) {
  const Params& params = args.params;
  ChannelInputs<T, kPass> inputs;
  inputs.load(params, index);
  Channel<Acc<T>> channel = inputs.decode(params);
  finalize_statistics<kPass>(params, args.constants, index, Sums<Acc<T>>{}, write_statistics,
                             channel);
  return channel;
}

template <typename A>
TRIOPS_DEVICE Coefficients<A> select_coefficients(bool first, const Coefficients<A>& a,
                                                  const Coefficients<A>& b) {
  return {first ? a.center : b.center, first ? a.scale : b.scale, first ? a.bias : b.bias,
          first ? a.slope : b.slope, first ? a.intercept : b.intercept};
}

template <typename T, Pass kPass, bool kNhwc>
__global__ void __launch_bounds__(
    kElementwiseThreads,
    clamp_resident_blocks(kElementwiseThreads,
                          get_elementwise_blocks_per_sm(sizeof(T), kPass, kNhwc)))
    abn_elementwise_kernel(const TRIOPS_GRID_CONSTANT ElementwiseArgs<T> args) {
  constexpr int kSize = Vec128<T>::kSize;
  const Params& params = args.params;
  const ElementwisePlan& plan = args.plan;
  const int block = static_cast<int>(blockIdx.x) - args.statistics_block_count;
  if (block < 0) {
    const int64_t channel = int64_t{blockIdx.x} * kElementwiseThreads + thread_index();
    if (channel < params.shape.channels) compute_coefficients<T, kPass>(args, channel, true);
    if (channel == 0) count_batch(params);
    return;
  }

  // Blocks that run together take neighboring addresses.
  const int slot = kNhwc ? args.width.remainder(thread_index()) : thread_index();
  const int64_t stride = plan.stride;
  const int64_t period = plan.period;
  const int64_t whole_vectors = args.whole_vectors;
  const int64_t block_offset =
      int64_t{kNhwc ? args.chunks.quotient(block) : block} * (plan.steps * plan.rounds) * stride;
  const int64_t chunk = kNhwc ? int64_t{args.chunks.remainder(block)} * plan.width : 0;
  const int64_t row_offset = kNhwc ? args.width.quotient(thread_index()) * period : 0;
  const int steps = !kNhwc || (row_offset < stride && chunk + slot < period) ? plan.steps : 0;
  int64_t first = block_offset + row_offset + chunk + slot;

  const auto elements_in = [&](int64_t index) {
    return static_cast<int>(clamp<int64_t>(args.elements - index * kSize, 0, kSize));
  };
  Vec128<T> buffered[kMaxElementwiseSteps][kInputs<kPass>] = {};
  const auto load = [&] {
#pragma unroll
    for (int i = 0; i < kMaxElementwiseSteps; ++i) {
      if (i >= steps) break;
      const int64_t index = first + i * stride;
#pragma unroll
      for (int tensor = 0; tensor < kInputs<kPass>; ++tensor) {
        const T* source = static_cast<const T*>(get_input_pointer(params, tensor)) + index * kSize;
        if (index < whole_vectors) {
          buffered[i][tensor] = load_vector<T>(source);
        } else if (index * kSize < args.elements) {
          buffered[i][tensor] = bit_cast<Vec128<T>>(load_elements(source, elements_in(index)));
        }
      }
    }
    if (!has_residual<kPass>(params.residual)) return;
#pragma unroll 1
    for (int i = 0; i < steps && first + i * stride < whole_vectors; ++i) {
      VectorAccess<T>{args.mask_layout, first + i * stride}.template prefetch<kPass>(
          params.residual);
    }
  };

  // In the NCHW form, filling the table before the loads reduces register pressure.
  if constexpr (kNhwc) load();
  const PlaneTable<T> table(args, (kNhwc ? chunk : block_offset) * kSize);
#pragma unroll 1
  for (int plane = thread_index(); plane < plan.planes; plane += kElementwiseThreads) {
    table[plane] = compute_coefficients<T, kPass>(args, table.channel(plane), false);
  }
  if constexpr (!kNhwc) load();
  __syncthreads();
  Coefficients<Acc<T>> channels[kNhwc ? kSize : 2];
  if constexpr (kNhwc) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) channels[i] = table[table.plane(slot * kSize + i)];
  }

  // The loop is not unrolled, because it has the code of every activation.
#pragma unroll 1
  for (int i = 0; i < (kNhwc ? steps * plan.rounds : steps); ++i, first += stride) {
    // With several rounds, `steps` is kMaxElementwiseSteps.
    if (kNhwc && i > 0 && i % kMaxElementwiseSteps == 0) load();
    const bool is_whole = first < whole_vectors;
    if (!is_whole && first * kSize >= args.elements) return;
    const int offset = (i * kElementwiseThreads + slot) * kSize;
    if constexpr (!kNhwc) {
      channels[0] = table[table.plane(offset)];
      channels[1] = table[table.plane(offset + kSize - 1)];
    }
    const auto get_channel = [&](int k) {
      if constexpr (kNhwc) return channels[k];
      return select_coefficients(k == 0 || k < table.left_in_plane(offset), channels[0],
                                 channels[1]);
    };
    auto elements = unpack_vectors<kPass>(buffered[0], 1);
    const VectorAccess<T> access{args.mask_layout, first, is_whole ? 0 : elements_in(first)};
    ElementOp<kPass>::compute_results(args.activation_params, get_channel, params.residual, access,
                                      elements);
    if (is_whole && !kNhwc && plan.streams) {
      __stcs(static_cast<uint4*>(params.result) + first,
             bit_cast<uint4>(from_acc_vector<T>(elements.values)));
    } else {
      access.store(params.result, elements.values);
    }
#pragma unroll
    for (int later = 1; later < kMaxElementwiseSteps; ++later) {
#pragma unroll
      for (int tensor = 0; tensor < kInputs<kPass>; ++tensor)
        store_vector(&buffered[later - 1][tensor], buffered[later][tensor]);
    }
  }
}

template <typename T, Pass kPass>
void launch_elementwise_kernel(const Params& params, Context& context) {
  Shape shape = params.shape;
  if (params.result == nullptr) shape.outer = 0;
  const ElementwisePlan plan =
      plan_elementwise_kernel(shape, params.dtype, kPass, get_device_limits(context));
  const bool write_statistics = kPass == Pass::kForward || params.grad_weight || params.grad_bias;
  const int statistics_block_count =
      write_statistics ? checked_int32_cast(ceil_div(shape.channels, kElementwiseThreads)) : 0;
  const ElementwiseArgs<T> arguments{
      .plan = plan,
      .statistics_block_count = statistics_block_count,
      .elements = shape.elements(),
      .whole_vectors = params.is_aligned() ? shape.elements() / Vec128<T>::kSize : 0,
      .width = FastDivmod(plan.width),
      .chunks = FastDivmod(plan.chunks),
      .inner = make_clamped_divmod(shape.inner),
      .channels = make_clamped_divmod(shape.channels),
      .activation_params = ActivationParams<Acc<T>>(params),
      .mask_layout = ReluMaskLayout(params.shape, params.dtype),
      .params = params,
      .constants = ReductionConstants(params.shape)};
  const LaunchShape grid{
      .blocks = int64_t{statistics_block_count} + plan.blocks,
      .threads = kElementwiseThreads,
      .shared_bytes = static_cast<int>(PlaneTable<T>::get_padded_index(plan.planes) *
                                       sizeof(Coefficients<Acc<T>>))};
  prepare_relu_mask(params, false, context);
  if (plan.is_nhwc) return launch<abn_elementwise_kernel<T, kPass, true>>(context, grid, arguments);
  launch<abn_elementwise_kernel<T, kPass, false>>(context, grid, arguments);
}

}  // namespace triops::abn
