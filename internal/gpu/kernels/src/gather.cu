// Writes block scales as f32 in the layout that cuBLASLt wants: a rows by cols
// matrix whose element (i, j) is scale number i*rowStep + j*colStep. Columns from
// count on are padding.
#include "scale.cuh"

KERNEL(gather) {
  u64 index = u64(groupIndex()) * threads() + threadIndex();
  u64 row = quotient(index, p.perRow), col = index - row * p.cols;
  awaitPredecessor();
  if (row >= p.rows) return;
  float scale = col < p.count ? loadScale(p.copy[0], row * p.gather.rowStep + col * p.gather.colStep) : 1;
  static_cast<float*>(p.dense)[index] = store() == StoreM ? 1 / scale : scale;
}
