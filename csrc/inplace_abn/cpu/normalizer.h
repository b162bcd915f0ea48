// Activated batch norm on the CPU. Where a thread can take whole channels, it writes each one
// right after summing it, while the channel is still in its cache.
#pragma once

#include <algorithm>
#include <memory>

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/parallel.h"
#include "common/kernel_trace.h"
#include "inplace_abn/cpu/heuristics.h"
#include "inplace_abn/cpu/loops_nchw.h"
#include "inplace_abn/cpu/loops_nhwc.h"

namespace triops::abn {

// Has backward's reduction store the activation's gradient in `result`, as it does for a residual,
// so that the element-wise step doesn't evaluate the exponential again.
inline Params cache_activation_gradient(Params params) {
  if (params.pass == Pass::kBackwardFromInput && has_exponential(params.activation) &&
      params.reduces() && params.residual.grad == nullptr && params.result != params.source) {
    params.residual.grad = params.result;
  }
  return params;
}

template <typename T, Pass kPass>
class Normalizer {
 public:
  using A = Acc<T>;

  explicit Normalizer(const Params& params)
      : params_(cache_activation_gradient(params)),
        result_params_(params_.get_result_params()),
        shape_(params.shape),
        constants_(params.shape),
        plan_(params, get_thread_count()),
        table_(std::make_unique_for_overwrite<Channel<A>[]>(shape_.channels)),
        sums_(std::make_unique_for_overwrite<Sums<double>[]>(summed_parts() * shape_.channels)) {}

  void run() {
    const bool writes = params_.result != nullptr;
    if (kernel_trace.record(plan_.kernel) == CpuKernel::kStream) {
      for_all_channels([&](const TileRange& tile) {
        load_channels(tile);
        finalize_channels(tile);
      });
      if (writes) stream();
    } else if (plan_.parts == 1) {
      for_each_tile([&](const TileRange& tile, int64_t part) {
        load_channels(tile);
        if (params_.reduces()) reduce(tile, part);
        finalize_channels(tile);
        if (writes) apply(tile);
      });
    } else {
      for_all_channels([&](const TileRange& tile) { load_channels(tile); });
      if (params_.reduces())
        for_each_tile([&](const TileRange& tile, int64_t part) { reduce(tile, part); });
      for_all_channels([&](const TileRange& tile) { finalize_channels(tile); });
      if (writes) for_each_tile([&](const TileRange& tile, int64_t /*part*/) { apply(tile); });
    }
    if (params_.counts_batch()) ++*params_.num_batches_tracked;
  }

 private:
  int64_t summed_parts() const { return params_.reduces() ? plan_.parts : 0; }

  // Each part's sums of a channel are in another thread's cache, hence the cost for each part.
  template <typename Body>
  void for_all_channels(const Body& body) {
    parallel_ranges(shape_.channels, 32 + 16 * summed_parts(),
                    [&](int64_t begin, int64_t end) { body(TileRange{begin, end - begin, 0, 0}); });
  }

  template <typename Body>
  void for_each_tile(const Body& body) {
    const int64_t parts = plan_.parts;
    const int64_t length = plan_.kernel == CpuKernel::kNhwc ? shape_.outer : shape_.count();
    const int64_t cost = (shape_.count() / parts + 64) * plan_.channels_per_tile;
    parallel_ranges(plan_.tile_count * parts, cost, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t part = task % parts;
        const int64_t first = task / parts * plan_.channels_per_tile;
        body(TileRange{first, min(plan_.channels_per_tile, shape_.channels - first),
                       length * part / parts, length * (part + 1) / parts},
             part);
      }
    });
  }

  void load_channels(const TileRange& tile) {
    for (int64_t channel = tile.first_channel; channel < tile.first_channel + tile.channels;
         ++channel) {
      ChannelInputs<T, kPass> inputs;
      inputs.load(params_, channel);
      if (params_.reduces()) inputs.load_samples(params_, constants_, channel);
      // Constructed in place: a copy would stall on store forwarding.
      new (&table_[channel]) Channel<A>(inputs.decode(params_));
    }
  }

  void finalize_channels(const TileRange& tile) {
    for (int64_t channel = tile.first_channel; channel < tile.first_channel + tile.channels;
         ++channel) {
      Sums<double> total{};
      for (int64_t part = 0; part < summed_parts(); ++part) {
        for (int k = 0; k < 3; ++k)
          total.values[k] += sums_[part * shape_.channels + channel].values[k];
      }
      finalize_statistics<kPass>(params_, constants_, channel, total, true, table_[channel]);
    }
  }

  // Calls body(loop, ops), with a separate function for each layout.
  template <typename Variant, typename Body>
  void dispatch_loop(const Params& params, const TileRange& tile,
                     PrefetchDistance prefetch_distance, const Body& body) const {
    const auto run = [&](const auto& loop) {
      dispatch_isa([&]<SimdLevel kLevel>() TRIOPS_LAMBDA_INLINE {
        body(loop, SimdOps<T, kPass, Variant, kLevel>(params, prefetch_distance));
      });
    };
    if (plan_.kernel == CpuKernel::kNhwc)
      return run(NhwcLoop<A, kPass>(shape_, tile, table_.get()));
    run(NchwLoop<A, kPass>(shape_, tile, table_.get()));
  }

  void reduce(const TileRange& tile, int64_t part) const {
    Sums<double>* sums = &sums_[part * shape_.channels + tile.first_channel];
    std::fill_n(sums, tile.channels, Sums<double>{});
    const auto run = [&]<typename Variant>() {
      dispatch_loop<Variant>(params_, tile, plan_.reduce_prefetch,
                             [sums](const auto& loop, const auto& ops)
                                 TRIOPS_LAMBDA_INLINE { loop.reduce(ops, sums); });
    };
    // Forward's sums depend on neither the activation nor the residual.
    if constexpr (kPass == Pass::kForward) {
      run.template operator()<LeakyReluVariant<kPass>>();
    } else {
      dispatch_loop_variant<kPass>(params_, run);
    }
  }

  void apply(const TileRange& tile) const {
    dispatch_loop_variant<kPass>(result_params_, [&]<typename Variant>() {
      dispatch_loop<Variant>(result_params_, tile, plan_.apply_prefetch,
                             [](const auto& loop, const auto& ops)
                                 TRIOPS_LAMBDA_INLINE { loop.apply(ops); });
    });
  }

  void stream() const {
    dispatch_loop_variant<kPass>(params_, [&]<typename Variant>() {
      const auto run = [&]<SimdLevel kLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
        using Ops = SimdOps<T, kPass, Variant, kLevel>;
        stream_planes(Ops(params_, plan_.apply_prefetch), shape_, table_.get(), begin * kLanes,
                      min(end * kLanes, shape_.elements()));
      };
      parallel_tasks(ceil_div(shape_.elements(), kLanes), kLanes, run);
    });
  }

  Params params_;
  Params result_params_;
  Shape shape_;
  ReductionConstants constants_;
  CpuPlan plan_;
  std::unique_ptr<Channel<A>[]> table_;
  std::unique_ptr<Sums<double>[]> sums_;  // (parts, channels). Each thread clears its own.
};

}  // namespace triops::abn
