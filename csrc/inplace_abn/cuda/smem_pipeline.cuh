// The pipeline of asynchronous copies that streams a thread's vectors through shared memory.
#pragma once

#include "common/cuda/cp_async.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "inplace_abn/cuda/tile_iterators.cuh"

namespace triops::abn {

// A thread reads back only what it copied itself, so the ring needs no barriers. Its steps are
// grouped into stages, and stage i uses ring slot i % kStages.
template <typename T, Pass kPass, TileIterator Iterator>
class SmemPipeline {
 public:
  using A = Acc<T>;

  TRIOPS_DEVICE SmemPipeline(const FusedArgs<T>& args, const Iterator& iterator)
      : args_(args),
        iterator_(iterator),
        steps_(iterator.steps()),
        stage_count_(args.stage.quotient(steps_ + args.plan.stage - 1)) {}

  TRIOPS_DEVICE void start_loads() const {
#pragma unroll 1
    for (int stage_index = 0; stage_index < min(stage_count_, kStages); ++stage_index)
      load_first_time(stage_index);
    commit_missing_stages();
  }

  // Accumulates `sums`. Afterwards the ring holds the last kStages stages, with the residual's
  // gradient in place of grad_output if there is one.
  TRIOPS_DEVICE void reduce(Sums<A>* sums) const {
    Coefficients<A> channels[kChannels];
    iterator_.read_coefficients(channels);
    for_each_tail_batch(args_.params.grad_output, [&](const auto& access, auto& elements) {
      ElementOp<kPass>::compute_terms(args_.activation_params, Lookup{channels},
                                      args_.params.residual, access, elements);
      access.for_each_element([&](int i, uint64_t /*offset*/) {
        accumulate<kPass>(elements.values[i], elements.grads[i], sums[i % kChannels]);
      });
    });
    if constexpr (kPass != Pass::kForward) prefetch_residual(0);
#pragma unroll 1
    for (int stage_index = 0; stage_index < stage_count_; ++stage_index) {
      if constexpr (kPass != Pass::kForward) prefetch_residual(stage_index + 1);
      __pipeline_wait_prior(kStages - 1);
      const auto reduce_stage = [&]<typename Op>(const Residual& residual) {
        for_each_step(stage_index, [&](int step, Vec128<T>* buffered) {
          auto elements = unpack_vectors<kPass>(buffered, block_threads());
          Op::compute_terms(args_.activation_params, Lookup{channels}, residual, get_access(step),
                            elements);
          if (has_residual<kPass>(residual))
            store_vector(buffered + block_threads(), from_acc_vector<T>(elements.grads));
#pragma unroll
          for (int i = 0; i < kSize; ++i)
            accumulate<kPass>(elements.values[i], elements.grads[i], sums[i % kChannels]);
        });
      };
      if constexpr (kPass == Pass::kForward) {
        reduce_stage.template operator()<ElementOp<kPass>>(Residual{});
      } else {
        dispatch_element_op(args_.activation_params.activation, args_.params.residual,
                            reduce_stage);
      }
      stage_index + kStages < stage_count_ ? load_first_time(stage_index + kStages)
                                           : __pipeline_commit();
    }
    // This overlaps with the cross-block reduction.
    if constexpr (kPass == Pass::kForward) prefetch_residual(get_apply_stage(0));
  }

  // With `prefetch_next_tile`, each ring slot is refilled for next() once it is consumed. A part
  // that doesn't fit in the ring is written in reverse: first what the ring holds, then what L2 saw
  // last.
  template <typename Next>
  TRIOPS_DEVICE void apply(const Next& next, bool prefetch_next_tile) const {
    Coefficients<A> channels[kChannels];
    iterator_.read_coefficients(channels);
    const ActivationParams<A>& activation_params = args_.result_activation_params;
    const Residual result_residual = kPass == Pass::kForward ? args_.params.residual : Residual{};
#pragma unroll 1
    for (int done = 0; done < stage_count_; ++done) {
      const int stage_index = get_apply_stage(done);
      if constexpr (kPass == Pass::kForward) prefetch_residual(get_apply_stage(done + 1));
      __pipeline_wait_prior(kStages - 1);
      const auto apply_stage = [&]<typename Op>(const Residual& residual) {
        for_each_step(stage_index, [&](int step, const Vec128<T>* buffered) {
          const VectorAccess<T> access = get_access(step);
          auto elements = unpack_vectors<kPass>(buffered, block_threads());
          Op::compute_results(activation_params, Lookup{channels}, residual, access, elements);
          uint4* result = static_cast<uint4*>(args_.params.result) + access.index;
          const auto vector = bit_cast<uint4>(from_acc_vector<T>(elements.values));
          // A streaming store leaves L2 to the stages that have yet to be read again.
          if (stage_index >= kStages) {
            __stcs(result, vector);
          } else {
            *result = vector;
          }
        });
      };
      dispatch_element_op(activation_params.activation, result_residual, apply_stage);
      if (prefetch_next_tile) {
        SmemPipeline(args_, next()).load_first_time(stage_index);
        continue;
      }
      if (stage_index >= kStages) load<true>(stage_index - kStages, args_.result_grad_output);
      __pipeline_commit();
    }
    if (prefetch_next_tile) commit_missing_stages();
    for_each_tail_batch(args_.result_grad_output, [&](const auto& access, auto& elements) {
      ElementOp<kPass>::compute_results(activation_params, Lookup{channels}, result_residual,
                                        access, elements);
      access.store(args_.params.result, elements.values);
    });
  }

 private:
  static constexpr int kSize = Vec128<T>::kSize;
  static constexpr int kChannels = Iterator::kChannels;
  static constexpr int kTensors = kInputs<kPass>;

  struct Lookup {
    const Coefficients<A>* channels;
    TRIOPS_DEVICE const Coefficients<A>& operator()(int i) const { return channels[i % kChannels]; }
  };

  // Calls body<an ElementOp>(residual). The cheapest cases get a loop of their own, in which the
  // branches on the activation and the residual would take a tenth of the time.
  template <typename Body>
  static TRIOPS_DEVICE void dispatch_element_op(Activation activation, const Residual& residual,
                                                const Body& body) {
    using enum Activation;
    if constexpr (kPass != Pass::kBackwardFromOutput) {
      // Backward applies ReLU through its mask.
      constexpr Activation kAfterResidual = kPass == Pass::kForward ? kRelu : kIdentity;
      if (has_residual<kPass>(residual) && activation == kAfterResidual)
        return body.template operator()<ElementOp<kPass, ActivationSet<kAfterResidual>>>(residual);
    }
    if (has_residual<kPass>(residual) || !is_piecewise_linear(activation))
      return body.template operator()<ElementOp<kPass>>(residual);
    using Activations =
        std::conditional_t<kPass == Pass::kBackwardFromOutput, ActivationSet<kLeakyRelu>,
                           ActivationSet<kRelu, kLeakyRelu, kIdentity>>;
    Activations::dispatch(activation, [&]<Activation kActivation>() {
      body.template operator()<ElementOp<kPass, ActivationSet<kActivation>>>(Residual{});
    });
  }

  TRIOPS_DEVICE VectorAccess<T> get_access(int step) const {
    return {args_.mask_layout, iterator_.vector_index(step)};
  }

  // The stage that apply() takes after `done` others.
  TRIOPS_DEVICE int get_apply_stage(int done) const {
    return stage_count_ > kStages ? stage_count_ - 1 - done : done;
  }

  TRIOPS_DEVICE void prefetch_residual(int stage_index) const {
    if (!has_residual<kPass>(args_.params.residual) || stage_index < 0) return;
    for_each_step(stage_index, [&](int step, const Vec128<T>* /*buffered*/) {
      get_access(step).template prefetch<kPass>(args_.params.residual);
    });
  }

  // __pipeline_wait_prior() assumes one committed group for every ring slot.
  TRIOPS_DEVICE void commit_missing_stages() const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage >= stage_count_) __pipeline_commit();
    }
  }

  // Calls body(step, this thread's address in the ring) for the steps of a stage.
  template <typename Body>
  TRIOPS_DEVICE void for_each_step(int stage_index, const Body& body) const {
    const int stage = args_.plan.stage;
    const int pitch = kTensors * block_threads();
    auto* buffered = get_dynamic_smem<Vec128<T>>(args_.plan.ring_offset) + thread_index() +
                     (stage_index & (kStages - 1)) * stage * pitch;
    const int end = min((stage_index + 1) * stage, steps_);
#pragma unroll 1
    for (int step = stage_index * stage; step < end; ++step, buffered += pitch)
      body(step, buffered);
  }

  // Calls body(ScatteredAccess, Elements) for what bypasses the ring.
  template <typename Body>
  TRIOPS_DEVICE void for_each_tail_batch(const void* grad_output, const Body& body) const {
    if (__builtin_expect(args_.plan.scalar_tail_count == 0, 1)) return;
    constexpr int kCount = Iterator::kTailElementsPerBatch;
    iterator_.for_each_tail_element([&](const int64_t* offsets) {
      const ScatteredAccess<T, kCount> access{args_.mask_layout, offsets};
      Elements<A, kCount> elements{};
      access.load(args_.params.source, elements.values);
      if constexpr (kTensors == 2) access.load(grad_output, elements.grads);
      body(access, elements);
    });
  }

  template <bool kLastUse>
  TRIOPS_DEVICE void load(int stage_index, const void* grad_output) const {
    for_each_step(stage_index, [&](int step, Vec128<T>* buffered) {
      const int64_t index = iterator_.vector_index(step);
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        const void* input = tensor == 0 ? args_.params.source : grad_output;
        copy_vector_async(buffered + tensor * block_threads(),
                          static_cast<const uint4*>(input) + index, kLastUse);
      }
    });
  }

  TRIOPS_DEVICE void load_first_time(int stage_index) const {
    if ((stage_count_ > kStages || args_.plan.use_evict_first) &&
        stage_index >= stage_count_ - kStages) {
      load<true>(stage_index, args_.params.grad_output);
    } else {
      load<false>(stage_index, args_.params.grad_output);
    }
    __pipeline_commit();
  }

  const FusedArgs<T>& args_;
  const Iterator& iterator_;
  int steps_;
  int stage_count_;
};

}  // namespace triops::abn
