// Sparse wgmma, fed by the bulk copy engine through a ring of STAGES stages.
//
// A block makes TOKENS tokens of GROUPS * BANDS bands of 64 features. One warp loads weights, one loads x,
// and GROUPS warpgroups multiply. Within a cluster, SHARE_X blocks use the same x and SHARE_W the same
// weights, which are then read once; SPLIT blocks divide the inputs, and add up their sums in a fixed order.
// An expert's run may end anywhere, so GROUPED jobs load, multiply and store only the chunks that they fill.
constexpr int BLOCK_BANDS = GROUPS * BANDS, PEERS = SHARE_X * SHARE_W, CLUSTER = PEERS * SPLIT;
constexpr int X_STAGE = DEPTH * TOKENS * LINE;
constexpr int STAGE_TILES = BLOCK_BANDS * DEPTH, TILE_BYTES = VALUE_BYTES + META_BYTES + SCALE_BYTES;
// Results leave in chunks of CHUNK tokens by one band.
constexpr int BAND_CHUNKS = TOKENS / CHUNK, CHUNKS = BANDS * BAND_CHUNKS;

// Offsets in shared memory. The partial sums of a split reuse the stages.
constexpr int FULL = 0, EMPTY = 256, RECEIVED = 512, TOKEN_SCALES = 768, RUNS = FP8_X ? 3072 : 1024;
constexpr int OUT = RUNS + GROUPED * 4 * MOST_EXPERTS;
constexpr int X = OUT + GROUPS * 2 * CHUNK * LINE, PARTIALS = X, VALUES = X + STAGES * X_STAGE;
constexpr int META = VALUES + STAGES * STAGE_TILES * VALUE_BYTES;
constexpr int SCALES = META + STAGES * STAGE_TILES * META_BYTES;
static_assert(SCALES + STAGES * STAGE_TILES * SCALE_BYTES <= SHARED_BYTES, "the stages must fit");
static_assert(!FP8_X || TOKEN_SCALES + GROUPS * TOKENS * 4 <= RUNS, "each group has a copy of x's scales");
static_assert(BLOCK_BANDS % SHARE_W == 0 && TOKENS % (8 * SHARE_X) == 0, "peers load equal shares");
static_assert(!GROUPED || SHARE_W * SPLIT == 1, "experts share only x");

typedef float Sums[BANDS][TOKENS / 2];

struct Ring {
  u32 stage = 0, parity = 0;
  INLINE u32 full() const { return shared_base() + FULL + 8 * stage; }
  INLINE u32 empty() const { return shared_base() + EMPTY + 8 * stage; }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Which parts of y, and of the inputs, fall to this block.
struct Work {
  int rank, x_rank, w_rank, part, first_peer;
  int count, across, first_step, end_step;

  INLINE Work(int count, int bands, int tiles) : count(count) {
    rank = blockIdx.x % CLUSTER, x_rank = rank % SHARE_X, w_rank = rank / SHARE_X % SHARE_W;
    part = rank / PEERS, first_peer = part * PEERS, across = ceil_div(bands, BLOCK_BANDS * SHARE_X);
    first_step = tiles / DEPTH * part / SPLIT, end_step = tiles / DEPTH * (part + 1) / SPLIT;
  }

  // Calls body(job, first band, first token). With a split, the grid has a cluster for each job.
  template <class Body>
  INLINE void for_each(Body body) const {
    constexpr int HEIGHT = TOKENS * SHARE_W, STRIP = (2048 + HEIGHT - 1) / HEIGHT;
    for_each_job<HEIGHT, STRIP, (SPLIT > 1)>(
        (const u32*)(shared + RUNS), count, across, blockIdx.x / CLUSTER, gridDim.x / CLUSTER,
        [&](Job job) { body(job, (job.column * SHARE_X + x_rank) * BLOCK_BANDS, job.token + w_rank * TOKENS); });
  }
};

INLINE void load_weights(const Work& work, const u8* values, const u8* meta, const u16* scale,
                         int bands, int tiles) {
  u16 blocks = 0;
  UNROLL for (int i = 0; i < SHARE_W; i++) blocks |= 1 << (work.first_peer + i * SHARE_X + work.x_rank);
  Ring ring;
  work.for_each([&](Job job, int band, int) {
    const u64 policy = job.alone ? EVICT_FIRST : EVICT_NORMAL;
    for (int step = work.first_step; step < work.end_step; step++, ring.advance()) {
      barrier_wait(ring.empty(), ring.parity ^ 1);
      barrier_expect(ring.full(), STAGE_TILES * TILE_BYTES);
      UNROLL for (int i = 0; i < BLOCK_BANDS / SHARE_W; i++) {
        const int own = i * SHARE_W + work.w_rank, slot = (ring.stage * BLOCK_BANDS + own) * DEPTH;
        // A band past the end repeats the last one; its results are clipped when they are stored.
        const u64 tile = (job.expert * bands + min(band + own, bands - 1)) * tiles + step * DEPTH;
        const auto load = [&](int to, const void* from, int bytes) {
          load_bytes<(SHARE_W > 1)>(shared_base() + to + slot * bytes, (const u8*)from + tile * bytes,
                                    DEPTH * bytes, ring.full(), blocks, policy);
        };
        load(VALUES, values, VALUE_BYTES);
        load(META, meta, META_BYTES);
        if (SCALE_BYTES) load(SCALES, scale, SCALE_BYTES);
      }
    }
  });
}

// The copy engine is slow to fill rows past the end with zeros, so the last rows have a shorter box, `tail`.
// Runs are read in boxes of a chunk. Stale lines, and those of the next run, only reach sums that are dropped.
INLINE void load_x(const Work& work, const TensorMap& x, const TensorMap& tail) {
  constexpr int BOX = GROUPED ? CHUNK : TOKENS / SHARE_X;
  const u16 blocks = ((1 << SHARE_X) - 1) << (work.rank - work.x_rank);
  const int own = work.x_rank * BOX;
  Ring ring;
  await_previous_kernel();
  work.for_each([&](Job job, int, int token) {
    const int real = max(0, min(TOKENS, job.end - token)), lines = GROUPED ? ceil_div(real, BOX) * BOX : real;
    const TensorMap* map = !GROUPED && lines - own < BOX ? &tail : &x;
    for (int step = work.first_step; step < work.end_step; step++, ring.advance()) {
      barrier_wait(ring.empty(), ring.parity ^ 1);
      barrier_expect(ring.full(), DEPTH * lines * LINE);
      UNROLL for (int first = 0; first < TOKENS; first += BOX * SHARE_X) {
        const int line = first + own;
        if (line >= lines) break;
        UNROLL for (int d = 0; d < DEPTH; d++)
          load_box<(SHARE_X > 1)>(shared_base() + X + ring.stage * X_STAGE + (d * TOKENS + line) * LINE, *map,
                                  (step * DEPTH + d) * TILE_INPUTS, token + line, ring.full(), blocks);
      }
    }
  });
}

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
    UNROLL for (int b = 0; b < BANDS; b++) multiply<0>(Width<N>(), sums[b], weights[d][b][0], line, places[d][b][0]);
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

// This thread's 4 sums of a chunk's octet of tokens.
INLINE float* piece(Sums& sums, int chunk, int octet) {
  return &sums[chunk / BAND_CHUNKS][chunk % BAND_CHUNKS * CHUNK / 2 + 4 * octet];
}

// Chunk c belongs to part c % SPLIT. Each thread sends its sums to its counterpart in the owning block.
INLINE void add_parts(Sums& sums, const Work& work) {
  const auto offset = [&](int chunk, int sender, int i) {
    const int slot = chunk / SPLIT * (SPLIT - 1) + sender;
    return PARTIALS + ((slot * (CHUNK / 8) + i) * GROUPS * 128 + threadIdx.x) * 16;
  };
  constexpr int SLOT_BYTES = CHUNK * GROUPS * 64 * 4;
  static_assert(PARTIALS + (CHUNKS + SPLIT - 1) / SPLIT * (SPLIT - 1) * SLOT_BYTES <= SHARED_BYTES,
                "the partial sums must fit");
  const int owned = (CHUNKS - work.part + SPLIT - 1) / SPLIT;
  if (threadIdx.x == 0) barrier_expect(shared_base() + RECEIVED, owned * (SPLIT - 1) * SLOT_BYTES);
  cluster_meet();  // every block is done with its stages
  UNROLL for (int c = 0; c < CHUNKS; c++) {
    const int owner = c % SPLIT;
    if (owner == work.part) continue;
    const u32 base = in_block(shared_base(), work.rank % PEERS + owner * PEERS);
    UNROLL for (int i = 0; i < CHUNK / 8; i++)
      send(base + offset(c, work.part - (work.part > owner), i), piece(sums, c, i), base + RECEIVED);
  }
  barrier_wait(shared_base() + RECEIVED, 0);
  UNROLL for (int c = 0; c < CHUNKS; c++) {
    if (c % SPLIT != work.part) continue;
    UNROLL for (int sender = 0; sender < SPLIT - 1; sender++)
      UNROLL for (int i = 0; i < CHUNK / 8; i++) {
        const float4 more = *(const float4*)(shared + offset(c, sender, i));
        float* s = piece(sums, c, i);
        s[0] += more.x, s[1] += more.y, s[2] += more.z, s[3] += more.w;
      }
  }
}

// What multiplies the sums of 8-bit x, and is then added. It is read early, so that nothing waits for it.
struct Finish {
  float row_scales[BANDS][2], biases[BANDS][2], token_scales[(TOKENS + 127) / 128];

  INLINE static float* shared_scales(int group) { return (float*)(shared + TOKEN_SCALES) + group * TOKENS; }

  INLINE void read(const float* x_scale, int token, int tokens) {
    UNROLL for (int i = 0; 128 * i < TOKENS; i++)
      token_scales[i] = x_scale[min(token + 128 * i + (int)threadIdx.x % 128, tokens - 1)];
  }

  INLINE void publish(int group) const {
    UNROLL for (int i = 0; 128 * i < TOKENS; i++)
      if (const int token = 128 * i + threadIdx.x % 128; token < TOKENS)
        shared_scales(group)[token] = token_scales[i];
    group_sync(group);
  }

  INLINE void apply(float* s, int group, int b, int octet) const {
    const float2 pair = ((const float2*)shared_scales(group))[4 * octet + threadIdx.x % 4];
    UNROLL for (int i = 0; i < 4; i++)
      s[i] = s[i] * (i % 2 ? pair.y : pair.x) * row_scales[b][i / 2] + biases[b][i / 2];
  }
};

// Where results go: through the copy engine, or with GROUPED from the threads, which can stop at a run's end.
struct Result {
  const TensorMap& map;
  u16* rows;
  int width;

  INLINE void write(int from, int band, int token, int end) const {
    constexpr int PIECES = GATED ? 4 : 8;
    UNROLL for (int first = 0; first < CHUNK; first += 128 / PIECES) {
      const int line = first + threadIdx.x % 128 / PIECES, piece = threadIdx.x % PIECES;
      if (const int column = 8 * (band * PIECES + piece); line < min(CHUNK, end - token) && column < width)
        *(uint4*)(rows + (u64)(token + line) * width + column) =
            *(const uint4*)(shared + from + line * LINE + (piece ^ line % 8) * 16);
    }
  }
};

// Transposes each chunk into one of the group's two buffers, and stores it from there.
INLINE void store(Sums& sums, const Finish& finish, const Work& work, const Result& y, int group, int band,
                  int token, int end, int& buffer) {
  const int thread = threadIdx.x % 128, row = thread % 8;
  const int column = GATED ? thread / 32 : thread / 32 * 2 + thread / 8 % 2;
  if (FP8_X) finish.publish(group);
  UNROLL for (int c = 0; c < CHUNKS; c++) {
    const int first = token + c % BAND_CHUNKS * CHUNK, out = OUT + (group * 2 + buffer) * CHUNK * LINE;
    if (c % SPLIT != work.part || (GROUPED && first >= end)) continue;
    UNROLL for (int i = 0; FP8_X && i < CHUNK / 8; i++)
      finish.apply(piece(sums, c, i), group, c / BAND_CHUNKS, c % BAND_CHUNKS * CHUNK / 8 + i);
    UNROLL for (int i = 0; i < CHUNK / 8; i++) {
      const float* s = piece(sums, c, i);
      const u32 to = shared_base() + out + (8 * i + row) * LINE + (column ^ row) * 16;
      if (GATED) store_transposed(to, narrow(gate(s[0], s[2]), gate(s[1], s[3])));
      else store_transposed(to, narrow(s[0], s[1]), narrow(s[2], s[3]));
    }
    if (!GROUPED) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    if (!GROUPED && thread == 0) await_stores();  // frees the next chunk's buffer
    group_sync(group);
    if (GROUPED) y.write(out, band + c / BAND_CHUNKS, first, end);
    else if (thread == 0) store_box(y.map, (band + c / BAND_CHUNKS) * 64, first, shared_base() + out);
    buffer ^= 1;
  }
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
