// The first and the last kernel of a layer of experts. A pair is a token and one of its k experts.
constexpr int BATCH = 8;  // of loads that are in flight together

// Sorts the pairs into runs. One block does it, with a thread for each expert. The order within a run is left
// to chance, since no result depends on it.
extern "C" __global__ void __launch_bounds__(MOST_EXPERTS)
    sparse_route(const int* ids, const int* expert_map, int* rows, u32* runs, int pairs, int known, int experts,
                 int most_runs) {
  u32 *counts = (u32*)shared, *warp_totals = counts + MOST_EXPERTS;
  const int own = threadIdx.x, lane = own % 32;
  const auto for_each_pair = [&](auto body) {
    for (int first = own; first < pairs; first += BATCH * MOST_EXPERTS) {
      u32 found[BATCH];  // unsigned, so that -1 is past every limit
      UNROLL for (int i = 0; i < BATCH; i++)
        found[i] = first + i * MOST_EXPERTS < pairs ? ids[first + i * MOST_EXPERTS] : -1;
      UNROLL for (int i = 0; i < BATCH; i++)
        if (expert_map) found[i] = found[i] < known ? expert_map[found[i]] : -1;
      UNROLL for (int i = 0; i < BATCH; i++)
        if (first + i * MOST_EXPERTS < pairs) body(first + i * MOST_EXPERTS, found[i]);
    }
  };
  admit_next_kernel();
  counts[own] = 0;
  await_previous_kernel();
  if (own < most_runs) runs[own] = 0;
  __syncthreads();
  for_each_pair([&](int, u32 expert) {
    if (expert < experts) atomicAdd(counts + expert, 1);
  });
  __syncthreads();

  // One running sum counts both the busy experts and their tokens, laid out as a run is.
  const u32 count = counts[own], step = (count > 0) << COUNT_BITS | count;
  u32 sum = step;
  UNROLL for (int reach = 1; reach < 32; reach *= 2)
    if (const u32 earlier = __shfl_up_sync(~0u, sum, reach); lane >= reach) sum += earlier;
  if (lane == 31) warp_totals[own / 32] = sum;
  __syncthreads();
  const u32 before = sum - step + __reduce_add_sync(~0u, lane < own / 32 ? warp_totals[lane] : 0);
  if (count) runs[before >> COUNT_BITS] = (u32)own << COUNT_BITS | count;
  counts[own] = before % (1 << COUNT_BITS);
  __syncthreads();
  for_each_pair([&](int pair, u32 expert) {
    rows[pair] = expert < experts ? atomicAdd(counts + expert, 1) : ~0u;
  });
}

// Adds up each token's weighted rows of y, in a fixed order. A thread takes a piece of 8 features.
extern "C" __global__ void __launch_bounds__(THREADS)
    sparse_sum(const uint4* y, uint4* total, const int* rows, const float* weights, int tokens, int pieces, int k) {
  admit_next_kernel();
  await_previous_kernel();
  const u32 at = blockIdx.x * THREADS + threadIdx.x, token = at / pieces;
  if (token >= tokens) return;
  float sums[8] = {};
  for (int first = 0; first < k; first += BATCH) {
    int found[BATCH];
    uint4 parts[BATCH];
    float shares[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) found[i] = first + i < k ? rows[token * k + first + i] : -1;
    UNROLL for (int i = 0; i < BATCH; i++) {
      parts[i] = found[i] < 0 ? uint4{0, 0, 0, 0} : y[(u64)found[i] * pieces + at % pieces];
      shares[i] = found[i] < 0 ? 0 : weights[token * k + first + i];
    }
    UNROLL for (int i = 0; i < 8 * BATCH; i++)
      sums[i % 8] += shares[i / 8] * widen(((u32*)parts)[i / 2] >> i % 2 * 16);
  }
  total[at] = {narrow(sums[0], sums[1]), narrow(sums[2], sums[3]), narrow(sums[4], sums[5]),
               narrow(sums[6], sums[7])};
}
