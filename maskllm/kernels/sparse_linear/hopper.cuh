// Thin wrappers of Hopper's instructions. Shared memory is named by 32-bit addresses throughout.
struct __align__(64) TensorMap { u64 opaque[16]; };

constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;

INLINE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

INLINE void barrier_init(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

INLINE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void barrier_arrive(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
      ::"r"(barrier), "r"(parity)
      : "memory");
}

// Waits for the cluster's threads that have not exited. It orders no writes, which would cost a full fence.
INLINE void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Stores 4 floats in another block, and counts their bytes on a barrier there.
INLINE void send(u32 to, const float* s, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(to), "f"(s[0]), "f"(s[1]), "f"(s[2]), "f"(s[3]), "r"(barrier)
               : "memory");
}

INLINE void group_sync(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

INLINE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// With MULTICAST a copy lands at the same address, and on the same barrier, in each block of `blocks`.
template <bool MULTICAST>
INLINE void load_bytes(u32 to, const u8* from, u32 bytes, u32 barrier, u16 blocks, u64 policy) {
  if (MULTICAST)
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4, %5;"
        ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(blocks), "l"(policy)
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
        : "memory");
}

template <bool MULTICAST>
INLINE void load_box(u32 to, const TensorMap& map, int column, int row, u32 barrier, u16 blocks) {
  if (MULTICAST)
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;"
        ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks)
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier)
        : "memory");
}

INLINE void store_box(const TensorMap& map, int column, int row, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      "cp.async.bulk.commit_group;" ::"l"(&map), "r"(column), "r"(row), "r"(from)
      : "memory");
}

// Stores one or two matrices of 8 x 8, whose rows' addresses come from the first 8 or 16 threads.
INLINE void store_transposed(u32 to, u32 first) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(to), "r"(first) : "memory");
}

INLINE void store_transposed(u32 to, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               ::"r"(to), "r"(first), "r"(second) : "memory");
}

INLINE void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Describes to wgmma a matrix of swizzled rows of WIDTH (64 or 128) bytes.
template <int WIDTH>
INLINE u64 describe(u32 address) {
  return (u64)(WIDTH == 128 ? 1 : 2) << 62 | (u64)(8 * WIDTH >> 4) << 32 | 1 << 16 | (address & 0x3FFFF) >> 4;
}

#if FP8_X
#define DEPTH_AND_TYPES "k64.f32.e4m3.e4m3 "
#define UNTRANSPOSED ";"
#else
#define DEPTH_AND_TYPES "k32.f32." TYPE "." TYPE " "
#define UNTRANSPOSED ", 0, 0;"
#endif

template <int TOKEN_COUNT>
struct Width {};

// Multiplies the first N tokens. EACH_WIDTH spells out the N / 2 sums, which the preprocessor cannot count.
#define MULTIPLY(N, SUMS, FOUR_OPERANDS, THREE_MORE, ...)                                                   \
  template <int SELECTOR>                                                                                   \
  INLINE void multiply(Width<N>, float (&d)[TOKENS / 2], u64 weights, u64 x, u32 places) {                  \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #N DEPTH_AND_TYPES SUMS ", " FOUR_OPERANDS          \
                 ", 1, 1, 1" UNTRANSPOSED                                                                   \
                 : __VA_ARGS__ : "l"(weights), "l"(x), "r"(places), "n"(SELECTOR));                         \
  }                                                                                                         \
  template <int SELECTOR>                                                                                   \
  INLINE void multiply(Width<N>, float (&d)[TOKENS / 2], const u32 (&w)[4], u64 x, u32 places) {            \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #N DEPTH_AND_TYPES SUMS ", {" FOUR_OPERANDS "}, "   \
                 THREE_MORE ", 1, 1, 1, 0;"                                                                 \
                 : __VA_ARGS__                                                                              \
                 : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(x), "r"(places), "n"(SELECTOR));         \
  }
EACH_WIDTH
