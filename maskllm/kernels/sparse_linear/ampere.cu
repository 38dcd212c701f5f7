// mma.sp, fed by cp.async through a ring of STAGES stages. Runs on Ampere and everything after it.
//
// A warp makes SLICES slices of 16 features by OCTETS octets of 8 tokens. A block has ACROSS warps along the
// features, DOWN along the tokens, and DEPTH that take turns at the inputs and add up in a fixed order.
constexpr int BLOCK_SLICES = ACROSS * SLICES, FEATURES = 16 * BLOCK_SLICES, TOKENS = 8 * DOWN * OCTETS;
constexpr int THREADS = 32 * ACROSS * DOWN * DEPTH;
constexpr int SLICE_VALUES = VALUE_BYTES / 4, SLICE_META = META_BYTES / 4, SLICE_SCALES = SCALE_BYTES / 4;
// Offsets within a stage.
constexpr int X = 0, VALUES = DEPTH * TOKENS * LINE, META = VALUES + DEPTH * BLOCK_SLICES * SLICE_VALUES;
constexpr int SCALES = META + DEPTH * BLOCK_SLICES * SLICE_META;
constexpr int STAGE = (SCALES + DEPTH * BLOCK_SLICES * SLICE_SCALES + LINE - 1) / LINE * LINE;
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

// Calls body(i) for each i below COUNT, spread over the block's threads and over OCTETS calls, one a `part`.
template <int COUNT, class Body>
INLINE void spread(int part, Body body) {
  UNROLL for (int first = 0; first < COUNT; first += THREADS)
    if (first / THREADS % OCTETS == part % OCTETS && (first + THREADS <= COUNT || first + threadIdx.x < COUNT))
      body(first + threadIdx.x);
}

// Copies a part of one stage of the values, places or scales. A slice past the end repeats the last one, and
// a tile past the end is zeros.
template <int SLICE_BYTES>
INLINE void load_weights(int part, u32 to, const void* from, int first_slice, int slices, int first_tile,
                         int tiles) {
  if constexpr (SLICE_BYTES > 0) {
    constexpr int PIECES = SLICE_BYTES / 16;
    const u8* start = (const u8*)from + (u64)(first_slice / 4 * tiles + first_tile) * 4 * SLICE_BYTES;
    spread<DEPTH * BLOCK_SLICES * PIECES>(part, [&](u32 i) {
      const u32 slice = min(first_slice + (int)(i / PIECES % BLOCK_SLICES), slices - 1) - first_slice / 4 * 4;
      const int tile = DEPTH > 1 ? i / PIECES / BLOCK_SLICES : 0;
      const u32 offset = ((slice / 4 * tiles + tile) * 4 + slice % 4) * SLICE_BYTES + i % PIECES * 16;
      copy(to + 16 * i, start + offset, tile < tiles - first_tile);
    });
  }
}

INLINE void compute(Job job, const u16* x, u16* y, const u8* values, const u8* meta, const u16* scale,
                    const u16* bias, int x_pitch, int y_pitch, int features, int inputs) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int across = warp % ACROSS, down = warp / ACROSS % DOWN, depth = warp / (ACROSS * DOWN);
  const int tiles = ceil_div(inputs, 64), steps = ceil_div(tiles, DEPTH);
  const int first_token = job.token, tokens = job.end, first_feature = job.column * FEATURES;
  // Rows and slices are counted from the start of the stack.
  const int first_row = job.expert * features + first_feature, rows = (job.expert + 1) * features;
  const int first_slice = first_row / 16, slices = ceil_div(rows, 16);

  const auto load = [&](int step, int slot, int part) {
    const u32 stage = shared_base() + slot * STAGE, tile = step * DEPTH;
    load_weights<SLICE_VALUES>(part, stage + VALUES, values, first_slice, slices, tile, tiles);
    load_weights<SLICE_META>(part + 1, stage + META, meta, first_slice, slices, tile, tiles);
    load_weights<SLICE_SCALES>(part + 2, stage + SCALES, scale, first_slice, slices, tile, tiles);
    const u16* start = x + (u64)first_token * x_pitch + tile * 64;
    spread<DEPTH * TOKENS * 8>(part + OCTETS / 2, [&](u32 i) {  // a token past the end repeats the last one
      const int line = i / 8, input = (DEPTH > 1 ? line / TOKENS * 64 : 0) + threadIdx.x % 8 * 8;
      const u32 offset = min(line % TOKENS, tokens - 1 - first_token) * x_pitch + input;
      copy(stage + X + line * LINE + (i ^ line) % 8 * 16, start + offset, input < inputs - (int)tile * 64);
    });
    if (part == OCTETS - 1) asm volatile("cp.async.commit_group;" ::: "memory");
  };
  const auto await_stage = [] {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
  };

  UNROLL for (int i = 0; i < (STAGES - 1) * OCTETS; i++) load(i / OCTETS, i / OCTETS, i % OCTETS);
  float sums[SLICES][OCTETS][4] = {};
  u32 factors[SLICES][2];
  UNROLL for (int i = 0; i < 2 * SLICES; i++)
    factors[i / 2][i % 2] =
        row_factor(scale, (first_slice + across * SLICES) * 16 + 8 * i + lane / 4, rows);

  // A step is two halves of 32 inputs. Each half's operands are read between the products of the half before
  // it, and so are the copies started: done apart, they would leave the tensor cores idle half of the time.
  struct Weights { u32 values[2][4], places; } now[SLICES], next[SLICES] = {};
  u32 octets[OCTETS][4];
  const auto read = [&](Weights (&w)[SLICES], int step, int slot, int half, int o) {
    const int stage = slot * STAGE, line = depth * TOKENS + (down * OCTETS + o) * 8 + lane % 8;
    load_matrices(octets[o], shared_base() + stage + X + line * LINE + ((4 * half + lane / 8) ^ (lane % 8)) * 16);
    UNROLL for (int s = o; s < SLICES; s += OCTETS) {
      const int slice = depth * BLOCK_SLICES + across * SLICES + s, at = stage + VALUES + slice * SLICE_VALUES;
      if (half == 0) {
        const u32 places = ((const u32*)(shared + stage + META + slice * SLICE_META))[lane];
        w[s].places = DEPTH == 1 || step * DEPTH + depth < tiles ? places : 0x44444444;  // any valid places do
      }
      const int piece = (2 * half + lane / 16) ^ (lane / 2 % 4);
      if (!WIDENED) load_matrices(w[s].values[half], shared_base() + at + lane % 16 * 64 + piece * 16);
      else if (half == 0) read_weights(w[s].values, at, stage + SCALES + slice * SLICE_SCALES, lane, factors[s]);
    }
  };
  const auto first_half = [&](int step, int slot, int free) {
    UNROLL for (int o = 0; o < OCTETS; o++) {
      UNROLL for (int s = 0; s < SLICES; s++)
        multiply<0>(sums[s][o], now[s].values[0], octets[o], now[s].places);
      read(now, step, slot, 1, o);
      load(step + STAGES - 1, free, o);
    }
  };
  const auto second_half = [&](int o) {
    UNROLL for (int s = 0; s < SLICES; s++) multiply<1>(sums[s][o], now[s].values[1], octets[o], now[s].places);
  };
  await_stage();
  UNROLL for (int o = 0; o < OCTETS; o++) read(now, 0, 0, 0, o);
  first_half(0, 0, STAGES - 1);
  // The barrier opens the loop, since anywhere else the compiler lifts the products above it.
  _Pragma("unroll 1") for (int step = 1, slot = 0; step < steps; step++) {
    await_stage();
    const int free = slot;
    slot = slot + 1 == STAGES ? 0 : slot + 1;
    UNROLL for (int o = 0; o < OCTETS; o++) second_half(o), read(next, step, slot, 0, o);
    UNROLL for (int s = 0; s < SLICES; s++) now[s] = next[s];
    first_half(step, slot, free);
  }
  UNROLL for (int o = 0; o < OCTETS; o++) second_half(o);
  asm volatile("cp.async.wait_all;" ::: "memory");  // the sums reuse the stages

  __syncthreads();
  float(*parts)[TOKENS][PITCH] = (float(*)[TOKENS][PITCH])shared;
  UNROLL for (int s = 0; s < SLICES; s++)
    UNROLL for (int o = 0; o < OCTETS; o++)
      UNROLL for (int i = 0; i < 4; i++) {
        const int token = (down * OCTETS + o) * 8 + lane % 4 * 2 + i % 2;
        parts[depth][token][(across * SLICES + s) * 16 + i / 2 * 8 + lane / 4] = sums[s][o][i];
      }
  __syncthreads();
  _Pragma("unroll 4") for (int i = threadIdx.x; i < TOKENS * FEATURES / 2; i += THREADS) {
    const int row = i / (FEATURES / 2), column = i % (FEATURES / 2) * 2;
    const int token = first_token + row, feature = first_feature + column;
    const int output = GATED ? feature / 16 * 8 + feature % 8 : feature;
    if (token >= tokens || output >= (GROUPED ? y_pitch : features) || (GATED && column % 16 >= 8)) continue;
    const auto sum = [&](int next) {
      float total = !GROUPED && bias && feature + next < features ? widen(bias[feature + next]) : 0;
      UNROLL for (int d = 0; d < DEPTH; d++) total += parts[d][row][column + next];
      return total;
    };
    *(u32*)(y + (u64)token * y_pitch + output) =  // the pitch is even, so the pair fits
        GATED ? narrow(gate(sum(0), sum(8)), gate(sum(1), sum(9))) : narrow(sum(0), sum(1));
  }
  if (GROUPED) __syncthreads();  // before the next job fills the stages
}

// With GROUPED, `count` is that of the runs, `features` are one expert's, and y has no gap between rows.
extern "C" __global__ void __launch_bounds__(THREADS)
    sparse_product(const u16* x, u16* y, const u8* values, const u8* meta, const u16* scale, const u16* bias,
                   const u32* runs, int x_pitch, int y_pitch, int count, int features, int inputs) {
  admit_next_kernel();
  await_previous_kernel();
  for_each_job<TOKENS, 1024 / TOKENS, !GROUPED>(
      runs, count, ceil_div(features, FEATURES), blockIdx.x, gridDim.x,
      [&](Job job) { compute(job, x, y, values, meta, scale, bias, x_pitch, y_pitch, features, inputs); });
}
