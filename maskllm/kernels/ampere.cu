// mma.sp, fed by cp.async through a ring of STAGES stages. Runs on Ampere and everything after it.
//
// A warp makes SLICES slices of 16 features by OCTETS octets of 8 tokens. A block has ACROSS warps along the
// features, DOWN along the tokens, and DEPTH that take turns at the inputs and add up in a fixed order.
constexpr int BLOCK_SLICES = ACROSS * SLICES, FEATURES = 16 * BLOCK_SLICES, TOKENS = 8 * DOWN * OCTETS;
constexpr int THREADS = 32 * ACROSS * DOWN * DEPTH;
constexpr int SLICE_VALUES = VALUE_BYTES / 4, SLICE_META = META_BYTES / 4;
// Offsets within a stage.
constexpr int X = 0, VALUES = DEPTH * TOKENS * LINE, META = VALUES + DEPTH * BLOCK_SLICES * SLICE_VALUES;
constexpr int STAGE = META + DEPTH * BLOCK_SLICES * SLICE_META;
constexpr int PITCH = FEATURES + 4;  // of the sums in shared memory; the 4 avoids bank conflicts
static_assert(STAGES * STAGE <= SHARED_BYTES && DEPTH * TOKENS * PITCH * 4 <= SHARED_BYTES, "it must fit");

// Copies 16 bytes, or writes zeros.
INLINE void copy(u32 to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

INLINE void load_matrices(u32 (&to)[4], u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

template <int SELECTOR>
INLINE void multiply(float (&d)[4], const u32 (&w)[4], const u32 (&x)[4], u32 places) {
  asm volatile("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." TYPE "." TYPE ".f32"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]),
                 "r"(places), "n"(SELECTOR));
}

// Calls body(i) for each i below COUNT, spread over the block's threads.
template <int COUNT, class Body>
INLINE void spread(Body body) {
  UNROLL for (int first = 0; first < COUNT; first += THREADS)
    if (first + THREADS <= COUNT || first + threadIdx.x < COUNT) body(first + threadIdx.x);
}

// Copies one stage of the values or of the places. A slice or tile past the end repeats the last one.
template <int SLICE_BYTES>
INLINE void load_weights(u32 to, const u8* from, int first_slice, int slices, int first_tile, int tiles) {
  constexpr int PIECES = SLICE_BYTES / 16;
  spread<DEPTH * BLOCK_SLICES * PIECES>([&](u32 i) {
    const u32 slice = min(first_slice + (int)(i / PIECES % BLOCK_SLICES), slices - 1);
    const u32 tile = min(first_tile + (int)(i / PIECES / BLOCK_SLICES), tiles - 1);
    copy(to + 16 * i,
         from + (u64)((slice / 4 * tiles + tile) * 4 + slice % 4) * SLICE_BYTES + i % PIECES * 16);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sparse_product(const u16* x, u16* y, const u8* values, const u8* meta, const u16* scale, const u16* bias,
                   long long x_pitch, long long y_pitch, int tokens, int features, int inputs) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int across = warp % ACROSS, down = warp / ACROSS % DOWN, depth = warp / (ACROSS * DOWN);
  const int tiles = ceil_div(inputs, 64), steps = ceil_div(tiles, DEPTH), slices = ceil_div(features, 16);
  // Tokens go in strips whose x stays in L2 while the weights pass.
  constexpr int STRIP = 1024 / TOKENS;
  const int columns = ceil_div(slices, BLOCK_SLICES), top = blockIdx.x / (STRIP * columns) * STRIP;
  const int height = min(STRIP, ceil_div(tokens, TOKENS) - top), rest = blockIdx.x - top * columns;
  const int first_slice = rest / height * BLOCK_SLICES, first_token = (top + rest % height) * TOKENS;

  const auto load = [&](int step) {
    const u32 stage = shared_base() + step % STAGES * STAGE;
    if (step < steps) {
      load_weights<SLICE_VALUES>(stage + VALUES, values, first_slice, slices, step * DEPTH, tiles);
      load_weights<SLICE_META>(stage + META, meta, first_slice, slices, step * DEPTH, tiles);
      spread<DEPTH * TOKENS * 8>([&](u32 i) {
        const int line = i / 8, token = first_token + line % TOKENS;
        const int input = (step * DEPTH + line / TOKENS) * 64 + i % 8 * 8;
        const bool real = token < tokens && input < inputs;
        copy(stage + X + line * LINE + (i ^ line) % 8 * 16, real ? x + token * x_pitch + input : x, real);
      });
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  admit_next_kernel();
  await_previous_kernel();
  UNROLL for (int step = 0; step < STAGES - 1; step++) load(step);
  float sums[SLICES][OCTETS][4] = {};
  u32 factors[SLICES][2];
  UNROLL for (int i = 0; i < 2 * SLICES; i++)
    factors[i / 2][i % 2] =
        row_factor(scale, (first_slice + across * SLICES) * 16 + 8 * i + lane / 4, features);
  for (int step = 0; step < steps; step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    load(step + STAGES - 1);
    if (step * DEPTH + depth >= tiles) continue;
    const int stage = step % STAGES * STAGE, slice = depth * BLOCK_SLICES + across * SLICES;
    const u32 w_row = shared_base() + stage + VALUES + slice * SLICE_VALUES + lane % 16 * 64;
    const u32 x_row = shared_base() + stage + X + (depth * TOKENS + down * OCTETS * 8 + lane % 8) * LINE;
    u32 places[SLICES], w[SLICES][2][4], octet[4];
    UNROLL for (int s = 0; s < SLICES; s++) {
      places[s] = ((const u32*)(shared + stage + META + (slice + s) * SLICE_META))[lane];
      if (FP8)
        expand(w[s], ((const uint4*)(shared + stage + VALUES + (slice + s) * SLICE_VALUES))[lane],
               factors[s]);
    }
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int s = 0; s < SLICES; s++)
        if (!FP8)
          load_matrices(w[s][half],
                        w_row + s * SLICE_VALUES + ((2 * half + lane / 16) ^ (lane / 2 % 4)) * 16);
      UNROLL for (int o = 0; o < OCTETS; o++) {
        load_matrices(octet, x_row + o * 8 * LINE + ((4 * half + lane / 8) ^ (lane % 8)) * 16);
        UNROLL for (int s = 0; s < SLICES; s++)
          (half ? multiply<1> : multiply<0>)(sums[s][o], w[s][half], octet, places[s]);
      }
    }
  }

  __syncthreads();
  float(*parts)[TOKENS][PITCH] = (float(*)[TOKENS][PITCH])shared;
  UNROLL for (int s = 0; s < SLICES; s++)
    UNROLL for (int o = 0; o < OCTETS; o++)
      UNROLL for (int i = 0; i < 4; i++) {
        const int token = (down * OCTETS + o) * 8 + lane % 4 * 2 + i % 2;
        parts[depth][token][(across * SLICES + s) * 16 + i / 2 * 8 + lane / 4] = sums[s][o][i];
      }
  __syncthreads();
  for (int i = threadIdx.x; i < TOKENS * FEATURES / 2; i += THREADS) {
    const int row = i / (FEATURES / 2), column = i % (FEATURES / 2) * 2;
    const int token = first_token + row, feature = first_slice * 16 + column;
    if (token >= tokens || feature >= features) continue;
    float low = bias ? widen(bias[feature]) : 0;
    float high = bias && feature + 1 < features ? widen(bias[feature + 1]) : 0;
    UNROLL for (int d = 0; d < DEPTH; d++) low += parts[d][row][column], high += parts[d][row][column + 1];
    *(u32*)(y + token * y_pitch + feature) = narrow(low, high);  // the pitch is even, so the pair fits
  }
}
