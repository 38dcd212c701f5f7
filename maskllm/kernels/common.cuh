// Shared by both kernels. They compute y[token][feature] = sum over k of W[feature][k] * x[token][k].
// The tensor cores want the sparse operand first, so accumulators hold y transposed.
// No header is included: NVRTC must compile this on a machine with no CUDA toolkit.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define UNROLL _Pragma("unroll")
#define INLINE __device__ __forceinline__
#if HALF
#define TYPE "f16"
#else
#define TYPE "bf16"
#endif

// A tile is 64 features by 64 inputs (tiles.py). The 64 inputs of one token are a line of 128 bytes.
constexpr int VALUE_BYTES = FP8 ? 2048 : 4096, META_BYTES = 512, LINE = 128;

extern __shared__ __align__(1024) u8 shared[];

INLINE u32 shared_base() { return (u32)__cvta_generic_to_shared(shared); }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE float widen(u16 value) {
  float wide = __uint_as_float((u32)value << 16);
  if (HALF) asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}

INLINE u32 narrow(float low, float high) {
  u32 pair;
  asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Turns a thread's 8-bit weights into its operands of a tile's two products. Moving the bits into place
// leaves the exponent's bias too small; the factors, one for each of the thread's rows, mend that and scale.
INLINE void expand(u32 (&to)[2][4], uint4 from, const u32 (&factors)[2]) {
  const u32 words[4] = {from.x, from.y, from.z, from.w};
  UNROLL for (int i = 0; i < 8; i++) {
    const u32 bytes = i % 2 ? words[i / 2] : words[i / 2] << 8;
    const u32 pair = (bytes & 0x80008000) | (bytes & 0x7F007F00) >> (HALF ? 1 : 4);
    asm("fma.rn." TYPE "x2 %0, %1, %2, %3;"
        : "=r"(to[i / 4][i % 4]) : "r"(pair), "r"(factors[i % 2]), "r"(0x80008000));
  }
}

INLINE u32 row_factor(const u16* scale, int feature, int features) {
  const float factor = FP8 ? widen(scale[min(feature, features - 1)]) * (HALF ? 0x1p8f : 0x1p120f) : 0;
  return narrow(factor, factor);
}

// On Hopper a kernel may start while the one before it still runs. Until `await_previous_kernel` returns,
// it may read weights and nothing else.
INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
