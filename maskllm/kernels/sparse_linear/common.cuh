// Shared by the kernels. The products compute y[token][feature] = sum over k of W[feature][k] * x[token][k].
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

// Weights have BITS bits, and x has 16 or, with FP8_X, 8. A line is 128 bytes of one token's inputs, and a
// tile is the weights of 64 features for one line (tiles.py).
constexpr int LINE = 128, TILE_INPUTS = FP8_X ? 128 : 64, VALUE_BYTES = 4 * BITS * TILE_INPUTS;
constexpr int META_BYTES = 8 * TILE_INPUTS, SCALE_BYTES = BITS == 4 ? 128 : 0;
// Weights that are narrower than x are widened in registers.
#define WIDENED (BITS < 16 && !FP8_X)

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

INLINE u32 multiply_add(u32 a, u32 b, u32 c = 0x80008000) {
  asm("fma.rn." TYPE "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Both `expand`s turn a thread's 16 weights into its operands of a tile's two products. Even operands belong
// to the upper of the thread's two rows, and odd ones to the lower.

// Moving e4m3's bits into place leaves the exponent's bias too small; the factors mend that, and scale.
INLINE void expand(u32 (&to)[2][4], uint4 from, const u32 (&factors)[2]) {
  const u32 words[4] = {from.x, from.y, from.z, from.w};
  UNROLL for (int i = 0; i < 8; i++) {
    const u32 bytes = i % 2 ? words[i / 2] : words[i / 2] << 8;
    const u32 pair = (bytes & 0x80008000) | (bytes & 0x7F007F00) >> (HALF ? 1 : 4);
    to[i / 4][i % 4] = multiply_add(pair, factors[i % 2]);
  }
}

// As the top of the mantissa of 16.0, 4 bits read as their code plus 24. A scale has so few bits that 24
// times it is exact, so one fused multiply-add gives the exact weight.
INLINE void expand(u32 (&to)[2][4], uint2 from, u32 both_scales) {
  constexpr int TOP = HALF ? 6 : 3;
  constexpr u32 SIXTEEN = HALF ? 0x4C004C00 : 0x41804180, MINUS_24 = HALF ? 0xCE00CE00 : 0xC1C0C1C0;
  const u32 scales[2] = {__byte_perm(both_scales, 0, 0x1010), __byte_perm(both_scales, 0, 0x3232)};
  const u32 offsets[2] = {multiply_add(scales[0], MINUS_24), multiply_add(scales[1], MINUS_24)};
  UNROLL for (int i = 0; i < 8; i++) {
    const int shift = i % 4 * 4 - TOP;
    const u32 word = i < 4 ? from.x : from.y;
    u32 pair = shift < 0 ? word << (-shift & 31) : word >> (shift & 31);
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(pair) : "n"(0x000F000F << TOP), "n"(SIXTEEN));  // and, or
    to[i / 4][i % 4] = multiply_add(pair, scales[i % 2], offsets[i % 2]);
  }
}

// Widens the weights of `thread`, counted from the start of the values and scales at these offsets.
INLINE void read_weights(u32 (&to)[2][4], int values, int scales, int thread, const u32 (&factors)[2]) {
  if (BITS == 8) expand(to, ((const uint4*)(shared + values))[thread], factors);
  else expand(to, ((const uint2*)(shared + values))[thread], ((const u32*)(shared + scales))[thread / 4]);
}

INLINE u32 row_factor(const u16* scale, int feature, int features) {
  if (BITS != 8 || FP8_X) return 0;
  const float factor = widen(scale[min(feature, features - 1)]) * (HALF ? 0x1p8f : 0x1p120f);
  return narrow(factor, factor);
}

// With GATED, rows of gate and up take turns in eights (stacks.py), and each pair gives one output.
INLINE float gate(float gate, float up) {
  float sigmoid = gate * -1.442695f;  // in base 2, with none of the care for subnormals that `__expf` takes
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return gate * sigmoid * up;
}

// With GROUPED, the weights are a stack of experts, and x has one run of tokens for each that is busy. A run
// is a word: the expert, above COUNT_BITS bits that count its tokens.
constexpr int COUNT_BITS = 22, MOST_EXPERTS = 1 << (32 - COUNT_BITS);

// The tokens from `token` on, of a run that stops at `end`, by one column of features. It is `alone` if no
// other job needs the same weights.
struct Job {
  int expert, column, token, end;
  bool alone;
};

// Calls body for jobs `job`, `job + stride` and so on, or ONCE. `count` is that of the runs, or else of the
// tokens. Jobs are HEIGHT tokens high, and go in strips whose x stays in L2 while the weights pass.
template <int HEIGHT, int STRIP, bool ONCE, class Body>
INLINE void for_each_job(const u32* runs, int count, int columns, int job, int stride, Body body) {
  _Pragma("unroll 1") for (int i = 0, first = 0; i < (GROUPED ? count : 1); i++) {
    const u32 run = GROUPED ? runs[i] : 0;
    const int tokens = GROUPED ? run % (1 << COUNT_BITS) : count, down = ceil_div(tokens, HEIGHT);
    for (; job < columns * down; job += stride) {
      const int top = job / (STRIP * columns) * STRIP, height = min(STRIP, down - top);
      const int rest = job - top * columns, token = first + (top + rest % height) * HEIGHT;
      body(Job{(int)(run >> COUNT_BITS), rest / height, token, first + tokens, down == 1});
      if (ONCE) return;
    }
    job -= columns * down, first += tokens;
  }
}

// On Hopper a kernel may start while the one before it still runs. Until `await_previous_kernel` returns,
// it may read weights and runs (see activations.cu), and nothing else.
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
