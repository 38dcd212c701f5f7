// hopper.cu's shared memory, its share of the work, and the warps that fill its stages.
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
