// The arithmetic of math.h on SIMD vectors, for the CPU's loops.
#pragma once

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "common/cpu/simd_pair.h"
#include "inplace_abn/math.h"

namespace triops::abn {

// Values that go into one single-precision sum before it is added to a double one.
constexpr int64_t kMaxTermsPerSum = 64;

// Some channels, over a part of their values.
struct TileRange {
  int64_t first_channel;
  int64_t channels;
  int64_t begin;  // A row index for NhwcLoop, or else an index into the channel's elements.
  int64_t end;
};

// How many elements ahead a loop starts loading each tensor.
struct PrefetchDistance {
  int64_t source;
  int64_t grad;
  int64_t result;
};

// One SIMD vector of a Residual's tensors. `count` is the number of valid lanes.
template <typename T, typename P>
struct SimdResidualAccess {
  int64_t offset;
  int64_t count;
  int64_t prefetch_distance;

  TRIOPS_INLINE void load(const void* tensor, P* values) const {
    const T* source = static_cast<const T*>(tensor);
    prefetch_line(source, offset + prefetch_distance);
    *values = count == P::kSize ? P::load(source + offset) : P::load(source + offset, count);
  }

  TRIOPS_INLINE void store(void* tensor, const P* values) const {
    T* result = static_cast<T*>(tensor);
    prefetch_line(result, offset + prefetch_distance);
    count == P::kSize ? values->store(result + offset) : values->store(result + offset, count);
  }

  // Threads would share the mask's bytes here, so write_relu_mask() has a pass of its own.
  TRIOPS_INLINE void store_mask(uint8_t* /*mask*/, const P* /*values*/) const {}

  TRIOPS_INLINE uint32_t load_mask(const uint8_t* mask) const {
    uint32_t word;
    memcpy(&word, mask + offset / 8, sizeof(word));
    return word >> (offset % 8);
  }

  TRIOPS_INLINE void apply_mask(uint32_t bits, P* values) const {
    using Mask = typename P::Mask;
    static constexpr Bits<Acc<T>> kLaneIndexes[kLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                          8, 9, 10, 11, 12, 13, 14, 15};
    *values = select(Mask(0) - ((Mask(bits) >> Mask::load(kLaneIndexes)) & 1), *values, P(0));
  }
};

// What a CPU loop is compiled for. The two most common activations have loops of their own, with no
// residual and so with no branch. Identity runs there as leaky ReLU with a slope of 1.
template <Pass kPass, typename Activations, bool kMayHaveResidual = false>
struct LoopVariant {
  using Op = ElementOp<kPass, Activations>;
  static constexpr bool kHasResidual = kMayHaveResidual;
};

template <Pass kPass>
using LeakyReluVariant = LoopVariant<kPass, ActivationSet<Activation::kLeakyRelu>>;

constexpr bool has_exponential(Activation activation) {
  using enum Activation;
  return activation == kSilu || activation == kGelu || activation == kElu;
}

// Calls body<LoopVariant>().
template <Pass kPass, typename Body>
void dispatch_loop_variant(const Params& params, const Body& body) {
  using enum Activation;
  if (!params.residual.is_present()) {
    if (params.activation == kLeakyRelu || params.activation == kIdentity)
      return body.template operator()<LeakyReluVariant<kPass>>();
    if constexpr (kPass != Pass::kBackwardFromOutput) {
      if (params.activation == kRelu)
        return body.template operator()<LoopVariant<kPass, ActivationSet<kRelu>>>();
    }
  }
  if constexpr (kPass == Pass::kBackwardFromOutput) {
    body.template operator()<LoopVariant<kPass, ActivationSet<kElu>>>();
  } else if (has_exponential(params.activation)) {
    body.template operator()<LoopVariant<kPass, ActivationSet<kSilu, kGelu, kElu>, true>>();
  } else {
    // A separate loop, so that each row block doesn't begin by loading the exponentials' constants.
    using Polynomials = ActivationSet<kRelu, kIdentity, kHardswish, kRelu6, kLeakyRelu>;
    body.template operator()<LoopVariant<kPass, Polynomials, true>>();
  }
}

// ElementOp on one SIMD vector. `count`, if given, is the number of valid lanes.
template <typename T, Pass kPass, typename Variant, SimdLevel kLevel>
class SimdOps {
 public:
  // With one register, AVX2's loops are bound by latency and by their scalar instructions.
  using P = std::conditional_t<kLevel == SimdLevel::kAvx2, SimdPair<Acc<T>, kLevel>,
                               SimdVector<Acc<T>, kLevel>>;

  TRIOPS_INLINE SimdOps(const Params& params, PrefetchDistance prefetch_distance)
      : activation_params_(params),
        prefetch_distance_(prefetch_distance),
        residual_(params.residual),
        source_(static_cast<const T*>(params.source)),
        grad_(static_cast<const T*>(params.grad_output)),
        result_(static_cast<T*>(params.result)) {}

  template <typename... Count>
  TRIOPS_INLINE void add(const Coefficients<P>& channels, Sums<P>& sums, int64_t offset,
                         Count... count) const {
    Elements<P, 1> elements = load(offset, count...);
    Variant::Op::compute_terms(activation_params_, Lookup{channels}, get_residual(),
                               get_access(offset, count...), elements);
    if constexpr (sizeof...(count) > 0) {
      elements.values[0] = elements.values[0].first(count...);
      if constexpr (Variant::kHasResidual) elements.grads[0] = elements.grads[0].first(count...);
    }
    accumulate<kPass>(elements.values[0], elements.grads[0], sums);
  }

  template <typename... Count>
  TRIOPS_INLINE void write(const Coefficients<P>& channels, int64_t offset, Count... count) const {
    prefetch_line(result_, offset + prefetch_distance_.result);
    Elements<P, 1> elements = load(offset, count...);
    Variant::Op::compute_results(activation_params_, Lookup{channels}, get_residual(),
                                 get_access(offset, count...), elements);
    elements.values[0].store(result_ + offset, count...);
  }

 private:
  struct Lookup {
    const Coefficients<P>& channels;
    TRIOPS_INLINE const Coefficients<P>& operator()(int /*index*/) const { return channels; }
  };

  TRIOPS_INLINE Residual get_residual() const {
    return Variant::kHasResidual ? residual_ : Residual{};
  }

  TRIOPS_INLINE SimdResidualAccess<T, P> get_access(int64_t offset,
                                                    int64_t count = P::kSize) const {
    return {offset, count, max(prefetch_distance_.source, prefetch_distance_.grad)};
  }

  template <typename... Count>
  TRIOPS_INLINE Elements<P, 1> load(int64_t offset, Count... count) const {
    prefetch_line(source_, offset + prefetch_distance_.source);
    if constexpr (kPass == Pass::kForward) {
      return {{P::load(source_ + offset, count...)}, {P(0)}};
    } else {
      prefetch_line(grad_, offset + prefetch_distance_.grad);
      return {{P::load(source_ + offset, count...)}, {P::load(grad_ + offset, count...)}};
    }
  }

  ActivationParams<Acc<T>> activation_params_;
  PrefetchDistance prefetch_distance_;
  Residual residual_;
  const T* source_;
  const T* grad_;
  T* result_;
};

// Adds a vector's lanes to as many doubles.
template <typename P>
TRIOPS_INLINE void add_lanes(const P& vector, double* totals) {
  typename LaneTraits<P>::Number lanes[P::kSize];
  vector.store(lanes);
  TRIOPS_SIMD
  for (int i = 0; i < P::kSize; ++i) totals[i] += lanes[i];
}

template <typename P, typename A>
TRIOPS_INLINE Coefficients<P> broadcast_coefficients(const Coefficients<A>& channel) {
  return {channel.center, channel.scale, channel.bias, channel.slope, channel.intercept};
}

}  // namespace triops::abn
