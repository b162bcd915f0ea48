// Compiler attributes of the functions that host and device code share.
#pragma once

#if defined(__CUDACC__)
#define TRIOPS_INLINE __host__ __device__ __forceinline__
#define TRIOPS_DEVICE __device__ __forceinline__
#elif defined(_MSC_VER)
#define TRIOPS_INLINE __forceinline
#else
// Forced, so that a helper is compiled for the instruction set of the kernel that calls it.
#define TRIOPS_INLINE inline __attribute__((always_inline))
#endif

// Goes after the parameter list of every lambda that a CPU kernel calls.
#if defined(__CUDACC__) || (defined(_MSC_VER) && !defined(__clang__))
#define TRIOPS_LAMBDA_INLINE
#else
#define TRIOPS_LAMBDA_INLINE __attribute__((always_inline))
#endif
