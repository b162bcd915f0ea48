// Bindings of activated batch norm.
#include <algorithm>
#include <numeric>

#include "common/torch_utils.h"
#include "inplace_abn/math.h"

namespace triops::abn {
namespace {

// Strides for a dense tensor whose dimensions lie in the same order in memory as those of `x`.
// An expanded tensor has no such order, and gets contiguous strides. The fake implementations in
// Python follow the same rule.
std::vector<int64_t> get_dense_strides_like(const Tensor& x) {
  const Sizes sizes = x.sizes();
  const Sizes strides = x.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] == 0) return get_dense_strides(sizes);
  }
  std::vector<size_t> order(sizes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t dim) { return strides[dim]; });
  std::vector<int64_t> dense(sizes.size());
  int64_t step = 1;
  for (const size_t dim : order) {
    dense[dim] = step;
    step *= max<int64_t>(sizes[dim], 1);
  }
  return dense;
}

// One pass over one tensor: its layout and the kernel's parameters.
class Layer {
 public:
  Layer(Pass pass, const Tensor& source, bool training)
      : context_(pass == Pass::kForward ? "abn_forward" : "abn_backward", source), source_(source) {
    if (source.dim() < 2 || source.size(1) == 0) {
      context_.throw_error("expected x of shape [N, C, ...] with C > 0, got {}",
                           format_sizes(source.sizes()));
    }
    // An empty tensor counts as contiguous whatever its strides.
    const bool is_contiguous = source.is_contiguous() && source.numel() > 0;
    strides_ = is_contiguous ? get_dense_strides(source.sizes()) : get_dense_strides_like(source);
    const int64_t channels = source.size(1);
    const int64_t count = source.numel() / channels;
    const int64_t inner = count == 0 ? 1 : (channels == 1 ? count : strides_[1]);
    params_.pass = pass;
    params_.dtype = get_dtype(source);
    params_.shape = {count / inner, channels, inner};
    params_.training = training;
    if (!is_dense(source)) {
      source_ = empty_like_source();
      copy_into(source_, source);
    }
    params_.source = source_.const_data_ptr();
  }

  void set_parameters(const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                      int64_t scale, int64_t activation, double activation_param) {
    if (scale < 0 || scale > std::to_underlying(Scale::kSigned) || activation < 0 ||
        activation > std::to_underlying(Activation::kHardswish)) {
      context_.throw_error("expected a Scale and an Activation, got {} and {}", scale, activation);
    }
    if (params_.pass == Pass::kBackwardFromOutput &&
        activation > std::to_underlying(Activation::kElu)) {
      context_.throw_error("expected an invertible Activation, got {}", activation);
    }
    if (weight) params_.weight = context_.get_array(*weight, "weight", {channels()});
    if (bias) params_.bias = context_.get_array(*bias, "bias", {channels()});
    params_.eps = eps;
    params_.scale = static_cast<Scale>(scale);
    params_.activation = static_cast<Activation>(activation);
    params_.activation_param = activation_param;
  }

  void set_gathered_stats(const OptionalTensor& gathered_stats, int64_t rank) {
    if (!gathered_stats) return;
    context_.check_tensor(*gathered_stats, "gathered_stats",
                          {gathered_stats->size(0), channels(), kLocalStatsSize},
                          get_dtype_code(Dtype::kFloat64));
    params_.gathered_stats =
        static_cast<const LocalStats*>(context_.contiguous(*gathered_stats).const_data_ptr());
    params_.world_size = static_cast<int>(gathered_stats->size(0));
    params_.rank = static_cast<int>(rank);
  }

  // Returns ReLU's mask, which is empty unless `saves_mask`.
  Tensor set_residual(const Tensor& residual, const OptionalTensor& statistics, bool saves_mask) {
    params_.residual.values = get_dense_data(residual, "residual");
    if (statistics) params_.residual.statistics = read_statistics(*statistics);
    Tensor mask =
        context_.empty({saves_mask ? get_relu_mask_bytes(params_.shape, params_.dtype) : 0},
                       aoti_torch_dtype_uint8());
    if (saves_mask) params_.residual.relu_mask = static_cast<uint8_t*>(mask.mutable_data_ptr());
    return mask;
  }

  // Returns the tensor for the residual's gradient. `saved` is ReLU's mask or the residual.
  Tensor set_residual_gradient(const OptionalTensor& saved, const OptionalTensor& second_grad) {
    if (params_.activation != Activation::kIdentity && !saved) {
      context_.throw_error("expected the residual or ReLU's mask, got neither");
    }
    if (params_.activation == Activation::kRelu && saved) {
      params_.residual.relu_mask = context_.read_tensor<uint8_t>(
          *saved, "mask", {get_relu_mask_bytes(params_.shape, params_.dtype)},
          aoti_torch_dtype_uint8());
      params_.activation = Activation::kIdentity;
    } else if (saved) {
      params_.residual.values = get_dense_data(*saved, "residual");
    }
    if (second_grad) params_.residual.second_grad_output = get_dense_data(*second_grad, "grad");
    Tensor grad = empty_like_source();
    params_.residual.grad = grad.mutable_data_ptr();
    return grad;
  }

  // Returns the statistics, which without `output` are all that it computes. Without a momentum,
  // the running ones are a cumulative average.
  Tensor forward(const OptionalTensor& output, const OptionalTensor& running_mean,
                 const OptionalTensor& running_var, const OptionalTensor& num_batches_tracked,
                 std::optional<double> momentum) {
    const bool tracks = running_mean && running_var;
    if (!tracks && (!params_.training || running_mean || running_var)) {
      context_.throw_error("expected both running statistics, or in training neither, got {}",
                           running_mean || running_var ? "one" : "neither");
    }
    if (tracks) {
      params_.running_mean = context_.get_array(*running_mean, "running_mean", {channels()});
      params_.running_var = context_.get_array(*running_var, "running_var", {channels()});
    }
    if (num_batches_tracked && params_.training) {
      context_.check_tensor(*num_batches_tracked, "num_batches_tracked", {},
                            aoti_torch_dtype_int64());
      params_.num_batches_tracked = static_cast<int64_t*>(num_batches_tracked->mutable_data_ptr());
    }
    params_.momentum = momentum.value_or(0);
    params_.cumulative = !momentum && params_.num_batches_tracked != nullptr;
    Tensor statistics =
        context_.empty({kStatistics, channels()}, get_dtype_code(get_acc_dtype(params_.dtype)));
    params_.statistics = statistics.mutable_data_ptr();

    const bool needs_copy = output && !is_dense(*output);
    if (output) params_.result = (needs_copy ? source_ : *output).mutable_data_ptr();
    params_.source = source_.const_data_ptr();  // A lazy clone moves when it is first written.
    run_kernel();
    if (needs_copy) copy_into(*output, source_);
    if (tracks && params_.training) {
      context_.write_back(*running_mean, params_.running_mean);
      context_.write_back(*running_var, params_.running_var);
    }
    return statistics;
  }

  // Returns the tensor that grad_output was copied to, if its layout is not the source's.
  OptionalTensor set_gradient(const Tensor& grad_output, const Tensor& statistics) {
    context_.check_tensor(grad_output, "grad_output", source_.sizes(),
                          get_dtype_code(params_.dtype));
    params_.statistics = read_statistics(statistics);
    OptionalTensor copy;
    if (!is_dense(grad_output)) {
      copy = empty_like_source();
      copy_into(*copy, grad_output);
    }
    params_.grad_output = (copy ? *copy : grad_output).const_data_ptr();
    return copy;
  }

  using Gradients = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor>;

  // A gradient is computed for each of these tensors that is given, in the dtype of that tensor.
  Gradients backward(const OptionalTensor& grad_input, const OptionalTensor& weight,
                     const OptionalTensor& bias) {
    const auto allocate = [&](const OptionalTensor& parameter,
                              TypeErasedArray& gradient) -> OptionalTensor {
      if (!parameter) return std::nullopt;
      Tensor tensor = context_.empty({channels()}, {1}, get_dtype_code(*parameter));
      gradient = {tensor.mutable_data_ptr(), get_dtype(tensor)};
      return tensor;
    };
    Gradients gradients{grad_input, allocate(weight, params_.grad_weight),
                        allocate(bias, params_.grad_bias)};
    if (grad_input) params_.result = grad_input->mutable_data_ptr();
    // The gradient doesn't depend on the saved tensor here, so aliasing it saves a read.
    if (!params_.training && !params_.reduces() && params_.activation == Activation::kIdentity) {
      params_.source = params_.grad_output;
    }
    run_kernel();
    return gradients;
  }

  Tensor compute_local_stats() {
    Tensor local_stats =
        context_.empty({channels(), kLocalStatsSize}, get_dtype_code(Dtype::kFloat64));
    params_.local_stats = static_cast<LocalStats*>(local_stats.mutable_data_ptr());
    run_kernel();
    return local_stats;
  }

  Tensor empty_like_source() const {
    return context_.empty(source_.sizes(), strides_, get_dtype_code(params_.dtype));
  }

  Tensor make_placeholder() const { return context_.empty({0}, get_dtype_code(params_.dtype)); }

 private:
  static constexpr int64_t kLocalStatsSize = sizeof(LocalStats) / sizeof(double);

  void run_kernel() {
    (params_.pass == Pass::kForward ? run_forward : run_backward)(params_, context_);
  }

  void* read_statistics(const Tensor& statistics) {
    return context_.read_tensor(statistics, "statistics", {kStatistics, channels()},
                                get_dtype_code(get_acc_dtype(params_.dtype)));
  }

  // The elements of `tensor` in the source's layout: its own, or those of a copy.
  const void* get_dense_data(const Tensor& tensor, const char* name) {
    context_.check_tensor(tensor, name, source_.sizes(), get_dtype_code(params_.dtype));
    if (is_dense(tensor)) return tensor.const_data_ptr();
    return context_.make_temporary_copy(tensor, strides_).const_data_ptr();
  }

  int64_t channels() const { return params_.shape.channels; }
  bool is_dense(const Tensor& tensor) const { return has_strides(tensor, strides_); }

  OpContext context_;
  Tensor source_;
  std::vector<int64_t> strides_;
  Params params_{};
};

Pass get_backward_pass(bool from_output) {
  return from_output ? Pass::kBackwardFromOutput : Pass::kBackwardFromInput;
}

// Where forward writes its result. The values are part of the operator's schema.
enum Destination : int64_t { kNewTensor, kInput, kNowhere };

// Returns the output if it is a new tensor, the statistics, and with a residual ReLU's mask.
std::tuple<OptionalTensor, Tensor, OptionalTensor> forward(
    const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& running_mean, const OptionalTensor& running_var,
    const OptionalTensor& num_batches_tracked, const OptionalTensor& gathered_stats,
    const OptionalTensor& residual, const OptionalTensor& residual_statistics, bool saves_mask,
    int64_t destination, std::optional<double> momentum, bool training, double eps, int64_t scale,
    int64_t activation, double activation_param) {
  Layer layer(Pass::kForward, x, training);
  layer.set_parameters(weight, bias, eps, scale, activation, activation_param);
  layer.set_gathered_stats(gathered_stats, 0);
  const OptionalTensor mask = residual && destination != kNowhere
                                  ? layer.set_residual(*residual, residual_statistics, saves_mask)
                                  : OptionalTensor();
  const OptionalTensor output =
      destination == kNewTensor ? layer.empty_like_source() : OptionalTensor();
  return {output,
          layer.forward(destination == kInput ? x : output, running_mean, running_var,
                        num_batches_tracked, momentum),
          mask};
}

// The next three are the same with no side effect, for compilers.

Tensor compute_batch_statistics(const Tensor& x, const OptionalTensor& weight,
                                const OptionalTensor& bias, double eps) {
  return std::get<1>(forward(x, weight, bias, {}, {}, {}, {}, {}, {}, false, kNowhere, 0, true, eps,
                             std::to_underlying(Scale::kWeight),
                             std::to_underlying(Activation::kIdentity), 1));
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): these arguments give an output and a mask.

// `from_output` only matters to backward.
std::tuple<Tensor, Tensor> forward_functional(
    const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& running_mean, const OptionalTensor& running_var, bool /*from_output*/,
    bool training, double eps, int64_t scale, int64_t activation, double activation_param) {
  const auto [output, statistics, mask] =
      forward(x, weight, bias, training ? std::nullopt : running_mean, running_var, {}, {}, {}, {},
              false, kNewTensor, 0, training, eps, scale, activation, activation_param);
  return {*output, statistics};
}

std::tuple<Tensor, Tensor, Tensor> forward_residual_functional(
    const OptionalTensor& residual_statistics, const Tensor& x, const Tensor& residual,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& running_mean,
    const OptionalTensor& running_var, bool saves_mask, bool training, double eps, int64_t scale,
    int64_t activation, double activation_param) {
  const auto [output, statistics, mask] =
      forward(x, weight, bias, training ? std::nullopt : running_mean, running_var, {}, {},
              residual, residual_statistics, saves_mask, kNewTensor, 0, training, eps, scale,
              activation, activation_param);
  return {*output, statistics, *mask};
}
// NOLINTEND(bugprone-unchecked-optional-access)

Tensor forward_local_stats(const Tensor& x) {
  return Layer(Pass::kForward, x, true).compute_local_stats();
}

// `output_mask` has bits 0, 1 and 2 for the gradients of the input, the weight and the bias.
// With `kInPlace`, the input's gradient overwrites `grad_output`.
template <bool kInPlace>
Layer::Gradients backward(const Tensor& grad_output, const Tensor& saved,
                          const OptionalTensor& weight, const OptionalTensor& bias,
                          const Tensor& statistics, const OptionalTensor& gathered_stats,
                          int64_t rank, int64_t output_mask, bool from_output, bool training,
                          double eps, int64_t scale, int64_t activation, double activation_param) {
  Layer layer(get_backward_pass(from_output), saved, training);
  layer.set_parameters(weight, bias, eps, scale, activation, activation_param);
  layer.set_gathered_stats(gathered_stats, rank);
  // A copy of grad_output is overwritten with the input's gradient, to save a tensor.
  const OptionalTensor copy = layer.set_gradient(grad_output, statistics);
  OptionalTensor grad_input;
  if (output_mask % 2 == 1) {
    grad_input = copy ? *copy : (kInPlace ? grad_output : layer.empty_like_source());
  }
  Layer::Gradients gradients =
      layer.backward(grad_input, output_mask / 2 % 2 == 1 ? weight : std::nullopt,
                     output_mask / 4 % 2 == 1 ? bias : std::nullopt);
  if constexpr (kInPlace) {
    if (copy && grad_input) copy_into(grad_output, *copy);
    std::get<0>(gradients).reset();
  }
  return gradients;
}

Tensor backward_local_stats(const Tensor& grad_output, const Tensor& saved,
                            const OptionalTensor& weight, const OptionalTensor& bias,
                            const Tensor& statistics, bool from_output, bool /*training*/,
                            double eps, int64_t scale, int64_t activation,
                            double activation_param) {
  Layer layer(get_backward_pass(from_output), saved, true);
  layer.set_parameters(weight, bias, eps, scale, activation, activation_param);
  const OptionalTensor copy = layer.set_gradient(grad_output, statistics);
  return layer.compute_local_stats();
}

// Returns the gradients of the input, the weight, the bias and the residual. The upstream gradient
// is `grad_output` plus `second_grad_output`, and `saved` is ReLU's mask or the residual. A
// parameter's gradient is empty if `output_mask` lacks it, because vmap takes no optional results.
std::tuple<Tensor, Tensor, Tensor, Tensor> backward_residual(
    const Tensor& grad_output, const OptionalTensor& second_grad_output,
    const OptionalTensor& saved, const Tensor& x, const OptionalTensor& weight,
    const OptionalTensor& bias, const Tensor& statistics, int64_t output_mask, bool training,
    double eps, int64_t scale, int64_t activation, double activation_param) {
  Layer layer(Pass::kBackwardFromInput, x, training);
  layer.set_parameters(weight, bias, eps, scale, activation, activation_param);
  const OptionalTensor copy = layer.set_gradient(grad_output, statistics);
  const Tensor grad_residual = layer.set_residual_gradient(saved, second_grad_output);
  const Tensor grad_input = copy ? *copy : layer.empty_like_source();
  const auto [_, grad_weight, grad_bias] =
      layer.backward(grad_input, output_mask / 2 % 2 == 1 ? weight : std::nullopt,
                     output_mask / 4 % 2 == 1 ? bias : std::nullopt);
  return {grad_input, grad_weight ? *grad_weight : layer.make_placeholder(),
          grad_bias ? *grad_bias : layer.make_placeholder(), grad_residual};
}

// Returns this rank's sums, and the residual's gradient.
std::tuple<Tensor, Tensor> backward_residual_local_stats(
    const Tensor& grad_output, const OptionalTensor& second_grad_output,
    const OptionalTensor& saved, const Tensor& x, const OptionalTensor& weight,
    const OptionalTensor& bias, const Tensor& statistics, bool /*training*/, double eps,
    int64_t scale, int64_t activation, double activation_param) {
  Layer layer(Pass::kBackwardFromInput, x, true);
  layer.set_parameters(weight, bias, eps, scale, activation, activation_param);
  const OptionalTensor copy = layer.set_gradient(grad_output, statistics);
  const Tensor grad_residual = layer.set_residual_gradient(saved, second_grad_output);
  return {layer.compute_local_stats(), grad_residual};
}

#ifndef USE_CUDA
// The indices of the channels for which is_non_invertible() holds.
std::vector<int64_t> find_non_invertible_channels(const OptionalTensor& weight,
                                                  const OptionalTensor& bias, int64_t channels,
                                                  double rounding, double underflow,
                                                  double tolerance, double eps, int64_t scale) {
  OpContext context("abn_find_non_invertible_channels", -1);
  Params params{};
  if (weight) params.weight = context.get_array(*weight, "weight", {channels});
  if (bias) params.bias = context.get_array(*bias, "bias", {channels});
  params.eps = eps;
  params.scale = static_cast<Scale>(scale);
  std::vector<int64_t> indices;
  for (int64_t channel = 0; channel < channels; ++channel) {
    if (is_non_invertible(params, channel, rounding, underflow, tolerance)) {
      indices.push_back(channel);
    }
  }
  return indices;
}
#endif

}  // namespace

#ifndef USE_CUDA
// It may get no tensor at all, and so has no device to be dispatched by.
STABLE_TORCH_LIBRARY_IMPL(triops, CompositeExplicitAutograd, library) {
  library.impl("abn_find_non_invertible_channels", TORCH_BOX(&find_non_invertible_channels));
}
#endif

TRIOPS_IMPLEMENT(library) {
  library.impl("abn", TORCH_BOX(&forward_functional));
  library.impl("abn_residual", TORCH_BOX(&forward_residual_functional));
  library.impl("abn_batch_statistics", TORCH_BOX(&compute_batch_statistics));
  library.impl("abn_forward", TORCH_BOX(&forward));
  library.impl("abn_forward_local_stats", TORCH_BOX(&forward_local_stats));
  library.impl("abn_backward", TORCH_BOX(&backward<false>));
  library.impl("abn_backward_", TORCH_BOX(&backward<true>));
  library.impl("abn_backward_residual", TORCH_BOX(&backward_residual));
  library.impl("abn_backward_residual_local_stats", TORCH_BOX(&backward_residual_local_stats));
  library.impl("abn_backward_local_stats", TORCH_BOX(&backward_local_stats));
}

}  // namespace triops::abn
