// What hopper.cu does with finished sums: it adds a split's parts, scales them, and stores them.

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
