// Converts runs of values on the CPU.
#pragma once

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/simd_instructions.h"
#include "common/cpu/simd_vector.h"
#include "common/dtype.h"

namespace triops {

// Between float16 and float, where the processor has instructions for that. Converts whole vectors,
// and returns how many values that was.
template <typename From, typename To>
TRIOPS_INLINE int64_t convert_vectors(const From* source, To* destination, int64_t count) {
  int64_t done = 0;
  [[maybe_unused]] const auto run = [&]<SimdLevel kLevel>() TRIOPS_LAMBDA_INLINE {
    using P = SimdVector<float, kLevel>;
    for (; done + P::kSize <= count; done += P::kSize)
      P::load(source + done).store(destination + done);
  };
#ifdef TRIOPS_X86_DISPATCH
  if (get_simd_level() >= SimdLevel::kAvx2) run_avx2(run);  // Every processor with AVX2 has F16C.
#elif defined(TRIOPS_NEON)
  run.template operator()<SimdLevel::kBaseline>();
#endif
  return done;
}

template <typename To, typename From>
TRIOPS_INLINE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else {
    return from_acc_type<To>(to_acc_type(value));
  }
}

template <typename From, typename To>
TRIOPS_INLINE void convert_run(const From* source, To* destination, int64_t count) {
  int64_t done = 0;
  if constexpr (std::is_same_v<From, Half> != std::is_same_v<To, Half>) {
    done = convert_vectors(source, destination, count);
  }
  source += done;
  destination += done;
  TRIOPS_SIMD
  for (int64_t i = 0; i < count - done; ++i) destination[i] = convert<To>(source[i]);
}

}  // namespace triops
