// Sparse wgmma, fed by the bulk copy engine through a ring of STAGES stages.
//
// A block makes TOKENS tokens of GROUPS * BANDS bands of 64 features. One warp loads weights, one loads x,
// and GROUPS warpgroups multiply. Within a cluster, SHARE_X blocks use the same x and SHARE_W the same
// weights, which are then read once; SPLIT blocks divide the inputs, and add up their sums in a fixed order.
// An expert's run may end anywhere, so GROUPED jobs load, multiply and store only the chunks that they fill.

// Keeps the compiler from moving uses of the sums across the asynchronous products.
INLINE void pin(Sums& sums) {
  UNROLL for (int b = 0; b < BANDS; b++)
    UNROLL for (int i = 0; i < TOKENS / 2; i++) asm volatile("" : "+f"(sums[b][i])::"memory");
}

// Waits for its own products: meanwhile another group, or the wait for memory, hides the gap.
template <int N>
INLINE void multiply_stage(Sums& sums, const Ring& ring, int group, const u32 (&factors)[BANDS][2]) {
  const int first = (ring.stage * BLOCK_BANDS + group * BANDS) * DEPTH, thread = threadIdx.x % 128;
  // A tile is two products. Descriptors count in 16 bytes.
  const u64 x = describe<128>(shared_base() + X + ring.stage * X_STAGE);
  u32 places[DEPTH][BANDS][2];
#if WIDENED
  u32 weights[DEPTH][BANDS][2][4];
#else
  u64 weights[DEPTH][BANDS][2];
  const u64 base = describe<64>(shared_base() + VALUES + first * VALUE_BYTES);
#endif
  barrier_wait(ring.full(), ring.parity);
  UNROLL for (int d = 0; d < DEPTH; d++)
    UNROLL for (int b = 0; b < BANDS; b++) {
      const int tile = first + b * DEPTH + d;
      if (FP8_X) {  // each product has a word of its own; in 16 bits, it has a half of the threads' words
        const uint2 words = ((const uint2*)(shared + META + tile * META_BYTES))[thread];
        places[d][b][0] = words.x, places[d][b][1] = words.y;
      } else {
        places[d][b][0] = ((const u32*)(shared + META + tile * META_BYTES))[thread];
      }
#if WIDENED
      read_weights(weights[d][b], VALUES + tile * VALUE_BYTES, SCALES + tile * SCALE_BYTES, thread, factors[b]);
#else
      UNROLL for (int half = 0; half < 2; half++)
        weights[d][b][half] = base + (b * DEPTH + d) * VALUE_BYTES / 16 + 2 * half;
#endif
    }
  UNROLL for (int tile = 0; tile < BANDS * DEPTH; tile++) {  // operands must be ready before the fence
    UNROLL for (int i = 0; i <= FP8_X; i++)
      asm volatile("" : "+r"(places[tile / BANDS][tile % BANDS][i])::"memory");
#if WIDENED
    UNROLL for (int i = 0; i < 8; i++)
      asm volatile("" : "+r"(weights[tile / BANDS][tile % BANDS][i / 4][i % 4]));
#endif
  }
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int d = 0; d < DEPTH; d++) {
    const u64 line = x + d * TOKENS * LINE / 16;
    UNROLL for (int b = 0; b < BANDS; b++)
      multiply<0>(Width<N>(), sums[b], weights[d][b][0], line, places[d][b][0]);
    UNROLL for (int b = 0; b < BANDS; b++)
      multiply<!FP8_X>(Width<N>(), sums[b], weights[d][b][1], line + 4, places[d][b][FP8_X]);
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Takes all steps of a job, at the narrowest width that holds its `lines` tokens.
template <int N = TOKENS>
INLINE void multiply_job(Sums& sums, Ring& ring, const Work& work, int group, const u32 (&factors)[BANDS][2],
                         int lines) {
  if constexpr (GROUPED && N > CHUNK)
    if (lines <= N - CHUNK) return multiply_job<N - CHUNK>(sums, ring, work, group, factors, lines);
  pin(sums);
  _Pragma("unroll 1") for (int step = work.first_step; step < work.end_step; step++, ring.advance()) {
    multiply_stage<N>(sums, ring, group, factors);
    // Every reader frees the stage itself: that is as fast as electing one, and racecheck can verify it.
    if (PEERS == 1) barrier_arrive(ring.empty());
    else UNROLL for (int i = 0; i < PEERS; i++) barrier_arrive(ring.empty(), work.first_peer + i);
  }
  pin(sums);
}

INLINE void compute(const Work& work, const Result& y, const u16* scales, const u16* bias, const float* x_scale,
                    int features, int group) {
  Ring ring;
  int buffer = 0;
  await_previous_kernel();
  work.for_each([&](Job job, int band, int token) {
    const u16* scale = scales + job.expert * features;
    band += group * BANDS;
    Sums sums;
    Finish finish;
    u32 factors[BANDS][2];
    if (FP8_X) finish.read(x_scale, token, job.end);
    UNROLL for (int b = 0; b < BANDS; b++)
      UNROLL for (int lower = 0; lower < 2; lower++) {
        const int row = threadIdx.x % 128 / 32 * 16 + lower * 8 + threadIdx.x % 32 / 4;
        const int feature = min((band + b) * 64 + row, features - 1);
        factors[b][lower] = row_factor(scale, feature, features);
        finish.biases[b][lower] = !GROUPED && bias ? widen(bias[feature]) : 0;
        if (FP8_X) finish.row_scales[b][lower] = widen(scale[feature]);
        const float start = !FP8_X && work.part == 0 ? finish.biases[b][lower] : 0;
        UNROLL for (int i = 0; i < TOKENS / 4; i++) sums[b][i / 2 * 4 + lower * 2 + i % 2] = start;
      }
    multiply_job(sums, ring, work, group, factors, job.end - token);
    if (SPLIT > 1) add_parts(sums, work);
    store(sums, finish, work, y, group, band, token, job.end, buffer);
  });
  if (threadIdx.x % 128 == 0) await_stores();
  if (PEERS > 1 && SPLIT == 1) cluster_meet();  // peers may still be signalling this block's barriers
}

// With GROUPED, `count` is that of the runs, `features` are one expert's, and y has no gap between rows.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    sparse_product(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap tail,
                   const __grid_constant__ TensorMap y_map, u16* y, const u8* values, const u8* meta,
                   const u16* scale, const u16* bias, const float* x_scale, const u32* runs, int y_pitch,
                   int count, int features, int tiles) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), bands = ceil_div(features, 64);
  const Work work(count, bands, tiles);
  for (int i = threadIdx.x; GROUPED && i < count; i += THREADS) ((u32*)(shared + RUNS))[i] = __ldcg(runs + i);
  if (threadIdx.x < STAGES) {
    barrier_init(shared_base() + FULL + 8 * threadIdx.x, 2);
    barrier_init(shared_base() + EMPTY + 8 * threadIdx.x, 128 * GROUPS * PEERS);
    if (threadIdx.x == 0) barrier_init(shared_base() + RECEIVED, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (threadIdx.x == 32) prefetch(x), prefetch(tail), prefetch(y_map);
  __syncthreads();
  if (PEERS > 1) cluster_meet();
  admit_next_kernel();

  if (warp >= 4 * GROUPS) {
#if GROUP_REGISTERS
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
#endif
    if (warp == 4 * GROUPS && elect_one()) load_weights(work, values, meta, scale, bands, tiles);
    if (warp == 4 * GROUPS + 1 && elect_one()) load_x(work, x, tail);
  } else {
#if GROUP_REGISTERS
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUP_REGISTERS));
#endif
    compute(work, {y_map, y, y_pitch}, scale, bias, x_scale, features, warp / 4);
  }
}
