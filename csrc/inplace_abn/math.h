// The arithmetic of activated batch norm, for the CPU and the GPU.
//
// Every pass has the same three steps. It maps each element to a centered value u (and, backward,
// to the gradient g before the activation) and sums these over the channel. From the sums it
// computes an affine function, f = slope * u + intercept. Then it writes act(f + residual) forward,
// or scale * g + f backward.
#pragma once

#include <cmath>

#include "inplace_abn/activations.h"
#include "inplace_abn/params.h"

namespace triops::abn {

// Forward sums u and u^2. Backward sums u, g*u and g.
template <Pass kPass>
constexpr int kSums = kPass == Pass::kForward ? 2 : 3;

// Forward reads the input. Backward reads the input or the output, and the gradient.
template <Pass kPass>
constexpr int kInputs = kPass == Pass::kForward ? 1 : 2;

template <typename A>
struct Sums {
  A values[3];
};

template <Pass kPass, typename A>
TRIOPS_INLINE void accumulate(const A& u, const A& g, Sums<A>& sums) {
  sums.values[0] += u;
  if constexpr (kPass == Pass::kForward) {
    sums.values[1] += u * u;
  } else {
    sums.values[1] += g * u;
    sums.values[2] += g;
  }
}

// The per-channel constants of ElementOp.
template <typename A>
struct Coefficients {
  A center;
  A scale;  // Backward, gamma * invstd. Forward, the factor of the residual.
  A bias;
  A slope;
  A intercept;
};

template <typename A>
struct Channel : Coefficients<A> {
  A weight;
  A invstd;
  A running_mean;
  A running_var;
};

// A few elements of a pass's inputs. F is a number or a SimdVector of them.
template <typename F, int kCount>
struct Elements {
  F values[kCount];  // The source, then u, then the result.
  F grads[kCount];   // grad_output, then g.
};

// Accesses the same elements in the tensors of a Residual.
template <typename Access, typename F>
concept ResidualAccess = requires(const Access access, void* tensor, uint8_t* mask, F* values) {
  access.load(tensor, values);
  access.store(tensor, values);
  access.store_mask(mask, values);  // From the values before ReLU.
  access.apply_mask(access.load_mask(mask), values);
};

template <typename F, int kCount, ResidualAccess<F> Access>
TRIOPS_INLINE void add_tensor(const Access& access, const void* tensor, F (&values)[kCount]) {
  F addends[kCount];
  access.load(tensor, addends);
  for (int i = 0; i < kCount; ++i) values[i] += addends[i];
}

// The element-wise steps. channel(i) returns the Coefficients of element i. `Activations` is an
// ActivationSet, which is dispatched once for all the elements.
template <Pass kPass, typename Activations = AllActivations<kPass>>
struct ElementOp {
  // Computes u and g, and stores g as the residual's gradient.
  template <typename A, typename F, int kCount, typename Lookup, ResidualAccess<F> Access>
  static TRIOPS_INLINE void compute_terms(const ActivationParams<A>& params, const Lookup& channel,
                                          const Residual& residual, const Access& access,
                                          Elements<F, kCount>& elements) {
    F* values = elements.values;
    F* grads = elements.grads;
    if constexpr (kPass == Pass::kBackwardFromOutput) {
      Activations::dispatch(params.activation, [&]<Activation kActivation>() TRIOPS_LAMBDA_INLINE {
        for (int i = 0; i < kCount; ++i) invert<kActivation>(params, values[i], grads[i]);
      });
    }
    for (int i = 0; i < kCount; ++i) values[i] = values[i] - channel(i).center;
    if constexpr (kPass == Pass::kBackwardFromInput) {
      if (residual.grad != nullptr) {
        const auto mask = residual.relu_mask ? access.load_mask(residual.relu_mask) : ~0U;
        if (residual.second_grad_output)
          add_tensor(access, residual.second_grad_output, elements.grads);
        access.apply_mask(mask, grads);
      }
      F z[kCount];
      for (int i = 0; i < kCount; ++i) z[i] = values[i] * channel(i).scale + channel(i).bias;
      if (residual.values != nullptr) add_tensor(access, residual.values, z);
      Activations::dispatch(params.activation, [&]<Activation kActivation>() TRIOPS_LAMBDA_INLINE {
        for (int i = 0; i < kCount; ++i)
          grads[i] = backpropagate<kActivation>(params, z[i], grads[i]);
      });
      if (residual.grad != nullptr) access.store(residual.grad, grads);
    }
  }

  // The same, and then replaces the values with the result.
  template <typename A, typename F, int kCount, typename Lookup, ResidualAccess<F> Access>
  static TRIOPS_INLINE void compute_results(const ActivationParams<A>& params,
                                            const Lookup& channel, const Residual& residual,
                                            const Access& access, Elements<F, kCount>& elements) {
    compute_terms(params, channel, residual, access, elements);
    F* values = elements.values;
    if constexpr (kPass == Pass::kForward) {
      for (int i = 0; i < kCount; ++i)
        values[i] = channel(i).slope * values[i] + channel(i).intercept;
      if (residual.values != nullptr) {
        F addends[kCount];
        access.load(residual.values, addends);
        for (int i = 0; i < kCount; ++i) values[i] += channel(i).scale * addends[i];
        if (residual.relu_mask != nullptr) access.store_mask(residual.relu_mask, values);
      }
      Activations::dispatch(params.activation, [&]<Activation kActivation>() TRIOPS_LAMBDA_INLINE {
        for (int i = 0; i < kCount; ++i) values[i] = activate<kActivation>(params, values[i]);
      });
    } else {
      for (int i = 0; i < kCount; ++i) {
        // In eval mode the slope is zero, which an infinite u must not turn into NaN.
        const F direct = channel(i).scale * elements.grads[i] + channel(i).intercept;
        values[i] = select(params.training, channel(i).slope * values[i] + direct, direct);
      }
    }
  }
};

// The constants of the reduction that depend only on the shape.
struct ReductionConstants {
  int64_t samples[3] = {};  // Where the center is sampled: inside, away from any padded border.
  double count;
  double inverse_count;
  double unbias;  // From the biased variance to the unbiased one.

  TRIOPS_INLINE explicit ReductionConstants(double count)
      : count(count), inverse_count(1 / max(count, 1.0)), unbias(count / max(count - 1, 1.0)) {}

  explicit ReductionConstants(const Shape& shape)
      : ReductionConstants(static_cast<double>(shape.count())) {
    for (int i = 0; i < 3 && count > 0; ++i) {
      const auto index = static_cast<int64_t>((0.1459 + 0.3573 * i) * count);
      samples[i] = index / shape.inner * shape.row() + index % shape.inner;
    }
  }
};

template <typename A>
TRIOPS_INLINE A compute_gamma(const Params& params, A weight) {
  const auto eps = static_cast<A>(params.eps);
  if (!params.weight || params.scale == Scale::kWeight) return weight;
  if (params.scale == Scale::kAbsolute) return (weight < 0 ? -weight : weight) + eps;
  return weight < 0 ? min(weight, -eps) : max(weight, eps);
}

// Whether inverting the rounded output would give the normalized input with an error of `tolerance`
// or more. `rounding` is the output's relative error, and `underflow` the absolute error after
// inverting the activation.
inline bool is_non_invertible(const Params& params, int64_t channel, double rounding,
                              double underflow, double tolerance) {
  const auto read = [&](const TypeErasedArray& values, double absent) {
    return values ? values.decode<double>(values.fetch(channel)) : absent;
  };
  const double gamma = std::fabs(compute_gamma(params, read(params.weight, 1)));
  return rounding * std::fabs(read(params.bias, 0)) + underflow >= tolerance * gamma;
}

// A channel's parameters and statistics. load() is separate from decode(), so that a GPU thread can
// do other work while the loads are in flight.
template <typename T, Pass kPass>
class ChannelInputs {
 public:
  using A = Acc<T>;

  TRIOPS_INLINE void load(const Params& params, int64_t index) {
    if (params.weight) weight_ = params.weight.fetch(index);
    if (params.bias) bias_ = params.bias.fetch(index);
    if constexpr (kPass == Pass::kForward) {
      if (params.running_mean) {
        running_mean_ = params.running_mean.fetch(index);
        running_var_ = params.running_var.fetch(index);
      }
      if (const A* statistics = static_cast<const A*>(params.residual.statistics)) {
        residual_slope_ = statistics[kSlope * params.shape.channels + index];
        residual_intercept_ = statistics[kIntercept * params.shape.channels + index];
      }
    } else {
      const A* statistics = static_cast<const A*>(params.statistics) + index;
      mean_ = statistics[kMean * params.shape.channels];
      invstd_ = statistics[kInvstd * params.shape.channels];
    }
  }

  // For a forward pass that sums.
  TRIOPS_INLINE void load_samples(const Params& params, const ReductionConstants& constants,
                                  int64_t index) {
    if (kPass != Pass::kForward || params.shape.outer == 0) return;
    const T* values = static_cast<const T*>(params.source) + index * params.shape.inner;
    for (int i = 0; i < 3; ++i) samples_[i] = values[constants.samples[i]];
  }

  TRIOPS_INLINE Channel<A> decode(const Params& params) const {
    Channel<A> channel{};
    channel.weight = params.weight ? params.weight.decode<A>(weight_) : 1;
    channel.bias = params.bias.decode<A>(bias_);
    if constexpr (kPass == Pass::kForward) {
      // Summing about a median of three keeps the variance exact when the mean is far larger
      // than the deviation, and one outlier can't move it.
      const A a = to_acc_type(samples_[0]);
      const A b = to_acc_type(samples_[1]);
      channel.center = max(min(a, b), min(max(a, b), to_acc_type(samples_[2])));
      channel.scale = residual_slope_;
      channel.bias += residual_intercept_;
      channel.running_mean = params.running_mean.decode<A>(running_mean_);
      channel.running_var = params.running_var.decode<A>(running_var_);
    } else {
      channel.center = kPass == Pass::kBackwardFromOutput ? channel.bias : mean_;
      channel.invstd = invstd_;
      channel.scale = compute_gamma(params, channel.weight) * invstd_;
    }
    return channel;
  }

 private:
  uint64_t weight_ = 0;
  uint64_t bias_ = 0;
  uint64_t running_mean_ = 0;
  uint64_t running_var_ = 0;
  T samples_[3] = {};
  A residual_slope_ = 1;
  A residual_intercept_ = 0;
  A mean_ = 0;
  A invstd_ = 0;
};

// Merges the ranks' means and squared deviations, in rank order.
TRIOPS_INLINE LocalStats merge_moments(const Params& params, int64_t index) {
  LocalStats merged{};
  for (int rank = 0; rank < params.world_size; ++rank) {
    const LocalStats local_stats = params.gathered_stats[rank * params.shape.channels + index];
    if (local_stats.count == 0) continue;
    const double fraction = local_stats.count / (merged.count + local_stats.count);
    const double gap = local_stats.values[0] - merged.values[0];
    merged.values[0] += gap * fraction;
    merged.values[1] += local_stats.values[1] + gap * gap * merged.count * fraction;
    merged.count += local_stats.count;
  }
  return merged;
}

template <typename S>
TRIOPS_INLINE S compute_rsqrt(S value) {
#ifdef __CUDA_ARCH__
  // On the block's critical path, where a float64 square root and division are slow.
  if constexpr (sizeof(S) == 8) return rsqrt(value);
#endif
  return 1 / std::sqrt(value);
}

template <typename A, typename S>
TRIOPS_INLINE void finalize_forward(const Params& params, ReductionConstants constants,
                                    int64_t index, const Sums<S>& sums, bool write_statistics,
                                    Channel<A>& channel) {
  S shift = sums.values[0] * static_cast<S>(constants.inverse_count);
  S variance = max(sums.values[1] * static_cast<S>(constants.inverse_count) - shift * shift, S(0));
  if (params.local_stats != nullptr) {
    const double mean = double{channel.center} + shift;
    if (write_statistics)
      params.local_stats[index] = {constants.count, {mean, variance * constants.count, 0}};
    return;
  }
  if (params.gathered_stats != nullptr) {
    const LocalStats merged = merge_moments(params, index);
    constants = ReductionConstants(merged.count);
    channel.center = static_cast<A>(merged.values[0]);
    shift = static_cast<S>(merged.values[0] - channel.center);
    variance = static_cast<S>(merged.values[1] * constants.inverse_count);
  } else if (!params.training) {
    channel.center = channel.running_mean;
    variance = channel.running_var;
  }
  const S invstd = compute_rsqrt(variance + static_cast<S>(params.eps));
  const S scale = compute_gamma(params, channel.weight) * invstd;
  channel.slope = static_cast<A>(scale);
  channel.intercept = static_cast<A>(channel.bias - shift * scale);
  if (!write_statistics) return;

  const S mean = channel.center + shift;
  const S unbiased = variance * static_cast<S>(constants.unbias);
  A* statistics = static_cast<A*>(params.statistics) + index;
  statistics[kMean * params.shape.channels] = static_cast<A>(mean);
  statistics[kInvstd * params.shape.channels] = static_cast<A>(invstd);
  statistics[kUnbiasedVariance * params.shape.channels] = static_cast<A>(unbiased);
  statistics[kSlope * params.shape.channels] = channel.slope;
  statistics[kIntercept * params.shape.channels] = static_cast<A>(channel.bias - mean * scale);
  if (params.training && params.running_mean && constants.count > 0) {
    const S step = params.cumulative ? 1 / static_cast<S>(*params.num_batches_tracked)
                                     : static_cast<S>(params.momentum);
    params.running_mean.store(index, (1 - step) * channel.running_mean + step * mean);
    params.running_var.store(index, (1 - step) * channel.running_var + step * unbiased);
  }
}

template <Pass kPass, typename A, typename S>
TRIOPS_INLINE void finalize_backward(const Params& params, ReductionConstants constants,
                                     int64_t index, Sums<S> own, bool write_statistics,
                                     Channel<A>& channel) {
  // The normalized input is unit * u. Ranks exchange sums of that, because they may differ in
  // whether they saved the input or the output.
  const S unit = kPass == Pass::kBackwardFromInput ? S{channel.invstd}
                                                   : 1 / S{compute_gamma(params, channel.weight)};
  own.values[0] *= unit;
  own.values[1] *= unit;
  if (params.local_stats != nullptr) {
    if (write_statistics)
      params.local_stats[index] = {constants.count, {own.values[0], own.values[1], own.values[2]}};
    return;
  }
  Sums<S> all = own;
  if (params.gathered_stats != nullptr) {
    all = {};
    double count = 0;
    for (int rank = 0; rank < params.world_size; ++rank) {
      const LocalStats local_stats = params.gathered_stats[rank * params.shape.channels + index];
      count += local_stats.count;
      for (int i = 0; i < 3; ++i) {
        all.values[i] += static_cast<S>(local_stats.values[i]);
        if (rank == params.rank) own.values[i] = static_cast<S>(local_stats.values[i]);
      }
    }
    constants = ReductionConstants(count);
  }

  // The normalized input's mean is zero, except for the rounding of the output that it was
  // recovered from. Subtracting it removes most of that error.
  S mean = 0;
  if (params.training) {
    const auto inverse_count = static_cast<S>(constants.inverse_count);
    mean = all.values[0] * inverse_count;
    const S slope = -channel.scale * (all.values[1] - all.values[2] * mean) * inverse_count;
    channel.slope = static_cast<A>(slope * unit);
    channel.intercept =
        static_cast<A>(-channel.scale * all.values[2] * inverse_count - slope * mean);
  }
  if (!write_statistics) return;

  const S sign = params.scale == Scale::kAbsolute && channel.weight < 0 ? -1 : 1;
  if (params.grad_weight)
    params.grad_weight.store(index, sign * (own.values[1] - own.values[2] * mean));
  if (params.grad_bias) params.grad_bias.store(index, own.values[2]);
}

// Computes a channel's slope and intercept, in the precision of `sums`. With `write_statistics`,
// which one caller per channel sets, it also writes the statistics or the parameters' gradients.
template <Pass kPass, typename A, typename S>
TRIOPS_INLINE void finalize_statistics(const Params& params, const ReductionConstants& constants,
                                       int64_t index, const Sums<S>& sums, bool write_statistics,
                                       Channel<A>& channel) {
  if constexpr (kPass == Pass::kForward) {
    finalize_forward(params, constants, index, sums, write_statistics, channel);
  } else {
    finalize_backward<kPass>(params, constants, index, sums, write_statistics, channel);
  }
}

}  // namespace triops::abn
