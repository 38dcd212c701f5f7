// Prepares x for a product. A block takes one token, and each thread keeps PIECES pieces of 8 inputs.
// With FP8_X it rounds them to e4m3, with a power of two as the token's scale, bit for bit as
// `fp8_activations` does. With GROUPED it copies the token to its `k` rows in the experts' runs.
extern "C" __global__ void __launch_bounds__(THREADS)
    sparse_activations(const u16* x, u8* to, float* scales, const int* rows, int x_pitch, int to_bytes, int inputs,
                       int k) {
  if (!GROUPED) admit_next_kernel();
  await_previous_kernel();
  if (GROUPED) admit_next_kernel();  // routing is over, so the products may read the runs as soon as they start
  uint4 pieces[PIECES];
  UNROLL for (int p = 0; p < PIECES; p++) {
    const int at = p * THREADS + threadIdx.x;
    pieces[p] = 8 * at < inputs ? ((const uint4*)(x + (u64)blockIdx.x * x_pitch))[at] : uint4{0, 0, 0, 0};
  }
#if FP8_X
  u32 top = 0;  // without their signs, floats are ordered as their bits are
  UNROLL for (int i = 0; i < 4 * PIECES; i++) top = __vmaxu2(top, ((u32*)pieces)[i] & 0x7FFF7FFF);
  top = __reduce_max_sync(~0u, max(top & 0xFFFF, top >> 16));
  if (threadIdx.x % 32 == 0) ((u32*)shared)[threadIdx.x / 32] = top;
  __syncthreads();
  top = __reduce_max_sync(~0u, ((u32*)shared)[threadIdx.x % 32 % (THREADS / 32)]);

  const u32 power = (max(__float_as_uint(widen(top)), __float_as_uint(0x1p-64f)) + 0x1FFFFF) & 0x7F800000;
  const float scale = __uint_as_float(power) * 0x1p-8f, inverse = __frcp_rn(scale);
  uint2 ready[PIECES];
  UNROLL for (int p = 0; p < PIECES; p++) {
    u16 pairs[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 word = ((u32*)pieces)[4 * p + i];
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pairs[i]) : "f"(widen(word >> 16) * inverse), "f"(widen(word) * inverse));
    }
    ready[p] = {pairs[0] | (u32)pairs[1] << 16, pairs[2] | (u32)pairs[3] << 16};
  }
  typedef uint2 Piece;
#else
  const float scale = 1;
  const auto& ready = pieces;
  typedef uint4 Piece;
#endif
  for (int copy = 0; copy < (GROUPED ? k : 1); copy++) {
    const int row = GROUPED ? rows[blockIdx.x * k + copy] : blockIdx.x;
    if (row < 0) continue;
    if (FP8_X && threadIdx.x == 0) scales[row] = scale;
    UNROLL for (int p = 0; p < PIECES; p++)
      if (const int at = p * THREADS + threadIdx.x; 8 * at < inputs)
        ((Piece*)(to + (u64)row * to_bytes))[at] = ready[p];
  }
}
