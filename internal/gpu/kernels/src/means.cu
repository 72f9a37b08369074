// Finds each block's mean magnitude, adding in the order that internal/engine
// fixes. The first launch sums segments of 4096 elements; each further one takes
// five levels off the binary tree above them. A warp makes one sum.
#include "formats.cuh"

constexpr u32 segmentLength = 4096, batch = 32;

DEVICE double addAcross(double sum, u32 mask) {
  u64 bits = asBits(sum);
  return sum + asDouble(u64(shuffleXor(bits >> 32, mask)) << 32 | shuffleXor(bits, mask));
}

DEVICE double sumSegment(const Params& p, u64 start, u32 length, u32 lane) {
  double sum = 0;
  u32 done = 0;
  ROLLED for (; done + 32 * batch <= length; done += 32 * batch) {
    float x[batch];
    UNROLL for (u32 i = 0; i < batch; i++) x[i] = loadFloat(dense(), p.dense, start + done + lane + 32 * i);
    UNROLL for (u32 i = 0; i < batch; i++) sum += fabsf(x[i]);
  }
  ROLLED for (done += lane; done < length; done += 32) sum += fabsf(loadFloat(dense(), p.dense, start + done));
  UNROLL for (u32 mask = 16; mask; mask /= 2) sum = addAcross(sum, mask);
  return sum;
}

KERNEL(means) {
  const Copy& copy = p.copy[0];
  u64 index = (u64(groupIndex()) * threads() + threadIndex()) / 32;
  u64 block = quotient(index, p.tree.sumsPerBlock), place = index - block * p.tree.sumsPerBlock.value;
  u64 row = quotient(block, p.perRow), left = (block - row * copy.gridCols) * copy.blockCols.value;
  u64 length = min(copy.blockCols.value, p.cols - left);
  u32 lane = threadIndex() % 32;
  awaitPredecessor();
  if (skipped(p) || index >= p.count) return;

  double sum;
  if (p.tree.leaves) {
    u64 leaf = 32 * place + lane;
    sum = leaf < p.tree.leavesPerBlock ? p.tree.leaves[block * p.tree.leavesPerBlock + leaf] : 0;
    UNROLL for (u32 mask = 1; mask < 32; mask *= 2) sum = addAcross(sum, mask);
  } else {
    u64 done = min(place * segmentLength, length);
    sum = sumSegment(p, row * p.cols + left + done, min(u64(segmentLength), length - done), lane);
  }
  if (lane != 0) return;
  if (p.tree.sumsPerBlock.value > 1) {
    p.tree.sums[index] = sum;
  } else {
    copy.highs[block] = asBits(float(sum / double(length))) & ~signBit;
  }
}
