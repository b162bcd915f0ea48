// The activations, their derivatives and their inverses, for a number or a SimdVector of them. At
// a kink, the derivative is stock PyTorch's.
#pragma once

#include <cmath>

#include "common/exponential.h"
#include "inplace_abn/params.h"

namespace triops::abn {

// The activation's constants, in the type that the element-wise steps use.
template <typename A>
struct ActivationParams {
  Activation activation;
  bool training;
  A param;
  A inverse_param;
  A saturation;  // The least 1 + y / alpha that ELU's rounded output can stand for.

  explicit ActivationParams(const Params& params)
      : activation(params.activation),
        training(params.training),
        param(activation == Activation::kIdentity ? 1 : static_cast<A>(params.activation_param)),
        inverse_param(1 / param),
        saturation(params.dtype == Dtype::kFloat16    ? A(0x1p-13)
                   : params.dtype == Dtype::kBFloat16 ? A(0x1p-10)
                                                      : std::numeric_limits<A>::epsilon() / 2) {}
};

// NaN stays NaN.
template <typename F>
TRIOPS_INLINE F relu6(const F& z) {
  return select(z < 0, F(0), select(6 < z, F(6), z));
}

template <Activation kActivation, typename A, typename F>
TRIOPS_INLINE F activate(const ActivationParams<A>& params, const F& z) {
  using enum Activation;
  // Zero is on the negative branch of leaky ReLU and ELU, so it is written as -0: backward from the
  // output selects the branch by the sign bit.
  if constexpr (kActivation == kLeakyRelu) {
    return select(z <= 0, params.param * negative_abs(z), z);
  } else if constexpr (kActivation == kElu) {
    return select(z <= 0, params.param * negative_abs(exp_of_negative_plus<-1>(z)), z);
  } else if constexpr (kActivation == kRelu) {
    return select(z < 0, F(0), z);
  } else if constexpr (kActivation == kRelu6) {
    return relu6(z);
  } else if constexpr (kActivation == kSilu) {
    return z * sigmoid(z);
  } else if constexpr (kActivation == kGelu) {
    return z * evaluate_normal_distribution(z).cumulative;
  } else if constexpr (kActivation == kHardswish) {
    return z * relu6(z + 3) * (A(1) / 6);
  } else {
    return z;
  }
}

// The gradient of `z`, from that of activate(z).
template <Activation kActivation, typename A, typename F>
TRIOPS_INLINE F backpropagate(const ActivationParams<A>& params, const F& z, const F& grad) {
  using enum Activation;
  if constexpr (kActivation == kLeakyRelu) {
    return select(z <= 0, grad * params.param, grad);
  } else if constexpr (kActivation == kElu) {
    return select(z <= 0, grad * (params.param * exp_of_negative_plus<0>(z)), grad);
  } else if constexpr (kActivation == kRelu) {
    return select(z <= 0, F(0), grad);
  } else if constexpr (kActivation == kRelu6) {
    return select(z <= 0, F(0), select(6 <= z, F(0), grad));
  } else if constexpr (kActivation == kSilu) {
    const F gate = sigmoid(z);
    return grad * gate * (1 + z * (1 - gate));
  } else if constexpr (kActivation == kGelu) {
    const auto [cumulative, density] = evaluate_normal_distribution(z);
    return grad * (cumulative + z * density);
  } else if constexpr (kActivation == kHardswish) {
    return select(z <= -3, F(0), select(z < 3, grad * (z * (A(1) / 3) + A(0.5)), grad));
  } else {
    return grad;
  }
}

// Replaces the output `value` and its gradient with those before the activation.
template <Activation kActivation, typename A, typename F>
TRIOPS_INLINE void invert(const ActivationParams<A>& params, F& value, F& grad) {
  const auto negative = sign_bit(value);
  const F ratio = value * params.inverse_param;
  if constexpr (kActivation == Activation::kElu) {
    const F lowest = params.saturation - 1;
    const F derivative = select(ratio < -1, F(0), value + params.param);
    grad = grad * select(negative, derivative, F(1));
    value = select(negative, log1p_of_negative(select(ratio < lowest, lowest, ratio)), value);
  } else if constexpr (kActivation == Activation::kLeakyRelu) {
    grad = select(negative, grad * params.param, grad);
    value = select(negative, ratio, value);
  }
}

// A set of activations that a kernel is compiled for.
template <Activation kFirst, Activation... kOthers>
struct ActivationSet {
  // Calls body<activation>(). The last of the set stands for any that is not in it.
  template <typename Body>
  static TRIOPS_INLINE void dispatch(Activation activation, const Body& body) {
    if constexpr (sizeof...(kOthers) > 0) {
      if (activation != kFirst) return ActivationSet<kOthers...>::dispatch(activation, body);
    }
    body.template operator()<kFirst>();
  }
};

// Whether it is linear on each side of zero.
TRIOPS_INLINE bool is_piecewise_linear(Activation activation) {
  using enum Activation;
  return activation == kIdentity || activation == kLeakyRelu || activation == kRelu;
}

// The most common come first.
template <Pass kPass>
using AllActivations = std::conditional_t<
    kPass == Pass::kBackwardFromOutput, ActivationSet<Activation::kElu, Activation::kLeakyRelu>,
    ActivationSet<Activation::kRelu, Activation::kLeakyRelu, Activation::kIdentity,
                  Activation::kSilu, Activation::kHardswish, Activation::kRelu6, Activation::kGelu,
                  Activation::kElu>>;

}  // namespace triops::abn
