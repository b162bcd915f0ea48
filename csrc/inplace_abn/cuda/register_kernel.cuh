// Activated batch norm for channels that fit in one block's registers. It has a fraction of
// abn_fused_kernel's setup.
//
// Grid: one block for 2^width_bits adjacent channels.
// Block: adjacent lanes take the block's channels, and a thread holds up to
//   get_max_units_per_thread() vectors or elements.
// Shared memory: static; the warps' partial sums and the channels' coefficients.
// Synchronization: three block barriers, and none between blocks.
// Preconditions: params.reduces(), and use_register_kernel().
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "inplace_abn/cuda/element_access.cuh"
#include "inplace_abn/cuda/kernel_utils.cuh"
#include "inplace_abn/cuda/register_plan.h"

namespace triops::abn {

template <typename T>
struct RegisterArgs {
  RegisterPlan plan;
  FastDivmod plane_units;
  int gap;  // Units from the end of a channel's plane to the start of its next.
  ActivationParams<Acc<T>> activation_params;
  Params params;
  ReductionConstants constants;
};

// Gives every thread of the first warp its channel's sums over the block.
template <int kCount, typename A>
TRIOPS_DEVICE void reduce_over_block(Sums<A>& sums, int width) {
  __shared__ A warp_sums[kCount][kMaxRegisterKernelThreads];
  subwarp_all_reduce_sum<kCount>(sums.values, kWarpSize, width);
  if (lane_index() < width) {
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      warp_sums[k][warp_index() * width + lane_index()] = sums.values[k];
  }
  __syncthreads();
  if (warp_index() > 0) return;
  sums = {};
#pragma unroll 1
  for (int i = lane_index(); i < block_warps() * width; i += kWarpSize) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) sums.values[k] += warp_sums[k][i];
  }
  subwarp_all_reduce_sum<kCount>(sums.values, kWarpSize, width);
}

template <typename T, Pass kPass, bool kVectorized>
__global__ void __launch_bounds__(kMaxRegisterKernelThreads,
                                  get_register_kernel_threads_per_sm(sizeof(T)) /
                                      kMaxRegisterKernelThreads)
    abn_register_kernel(const TRIOPS_GRID_CONSTANT RegisterArgs<T> args) {
  using A = Acc<T>;
  constexpr int kMaxUnits = get_max_units_per_thread(kVectorized);
  constexpr int kSize = kVectorized ? Vec128<T>::kSize : 1;
  using Unit = std::conditional_t<kVectorized, uint4, T>;
  struct Values {
    T of[kSize];
  };
  __shared__ Coefficients<A> table[kWarpSize];
  const Params& params = args.params;
  const RegisterPlan& plan = args.plan;
  const int width = 1 << plan.width_bits;
  const int column = thread_index() & (width - 1);
  const int channel = (static_cast<int>(blockIdx.x) << plan.width_bits) + column;
  const bool exists = channel < params.shape.channels;
  const bool computes_coefficients = exists && thread_index() < width;
  ChannelInputs<T, kPass> inputs;
  if (computes_coefficients) {
    inputs.load_samples(params, args.constants, channel);
    inputs.load(params, channel);
  }

  // Calls body(i, offset) for this thread's units.
  const auto for_each_unit = [&](const auto& body) {
    const int step = block_threads() >> plan.width_bits;
    int unit = exists ? thread_index() >> plan.width_bits : plan.units;
#pragma unroll
    for (int i = 0; i < kMaxUnits; ++i, unit += step) {
      if (unit >= plan.units) break;
      body(i, static_cast<unsigned>(channel * args.plane_units.value() + unit +
                                    args.plane_units.quotient(unit) * args.gap));
    }
  };
  Unit buffered[kMaxUnits][kInputs<kPass>];
  for_each_unit([&](int i, unsigned offset) {
#pragma unroll
    for (int tensor = 0; tensor < kInputs<kPass>; ++tensor)
      buffered[i][tensor] = static_cast<const Unit*>(get_input_pointer(params, tensor))[offset];
  });
  const auto unpack = [&](int i) {
    Elements<A, kSize> elements;
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      elements.values[k] = to_acc_type(bit_cast<Values>(buffered[i][0]).of[k]);
      elements.grads[k] = to_acc_type(bit_cast<Values>(buffered[i][kInputs<kPass> - 1]).of[k]);
    }
    return elements;
  };
  // Identity runs as leaky ReLU with a slope of 1.
  using Activations =
      std::conditional_t<kPass == Pass::kBackwardFromOutput, ActivationSet<Activation::kLeakyRelu>,
                         ActivationSet<Activation::kRelu, Activation::kLeakyRelu>>;
  using Op = ElementOp<kPass, Activations>;

  Channel<A> finalized;
  if (computes_coefficients) table[column] = finalized = inputs.decode(params);
  __syncthreads();
  Coefficients<A> own = table[column];
  const auto get_channel = [&](int /*element*/) { return own; };
  Sums<A> sums{};
  for_each_unit([&](int i, unsigned /*offset*/) {
    auto elements = unpack(i);
    Op::compute_terms(args.activation_params, get_channel, {}, NoResidualAccess{}, elements);
#pragma unroll
    for (int k = 0; k < kSize; ++k) accumulate<kPass>(elements.values[k], elements.grads[k], sums);
  });
  reduce_over_block<kSums<kPass>>(sums, width);
  if (computes_coefficients) {
    finalize_statistics<kPass>(params, args.constants, channel, sums, true, finalized);
    table[column] = finalized;
    if (channel == 0) count_batch(params);
  }
  if (params.result == nullptr) return;
  __syncthreads();

  own = table[column];
  for_each_unit([&](int i, unsigned offset) {
    auto elements = unpack(i);
    Op::compute_results(args.activation_params, get_channel, {}, NoResidualAccess{}, elements);
    if constexpr (kVectorized) {
      store_vector(static_cast<Unit*>(params.result) + offset, from_acc_vector<T>(elements.values));
    } else {
      static_cast<T*>(params.result)[offset] = from_acc_type<T>(elements.values[0]);
    }
  });
}

template <typename T, Pass kPass>
void launch_register_kernel(const Params& params, Context& context) {
  const Shape& shape = params.shape;
  const RegisterPlan plan =
      *plan_register_kernel(shape, params.dtype, params.is_aligned(), get_device_limits(context));
  const int64_t plane_units = plan.units / shape.outer;
  const RegisterArgs<T> arguments{.plan = plan,
                                  .plane_units = FastDivmod(plane_units),
                                  .gap = static_cast<int>((shape.channels - 1) * plane_units),
                                  .activation_params = ActivationParams<Acc<T>>(params),
                                  .params = params,
                                  .constants = ReductionConstants(shape)};
  const LaunchShape grid{.blocks = plan.blocks, .threads = plan.threads};
  if (plan.is_vectorized)
    return launch<abn_register_kernel<T, kPass, true>>(context, grid, arguments);
  launch<abn_register_kernel<T, kPass, false>>(context, grid, arguments);
}

}  // namespace triops::abn
