// Quantizes blocks of any shape, even those that share a byte of codes: each
// element looks up its own block. One launch measures and another encodes.
#include "runs.cuh"

KERNEL(scattered) {
  const Copy& copy = p.copy[0];
  u64 index = u64(groupIndex()) * threads() + threadIndex();
  u64 row = quotient(index, p.perRow), first = (index - row * p.perRow.value) * 4;
  awaitPredecessor();
  if (skipped(p) || row >= p.rows) return;

  int count = min(u64(4), p.cols - first);
  u64 down = quotient(row, copy.blockRows);
  Global global = loadGlobal(p);
  u32 quads[maxQuads] = {};
  ROLLED for (int i = 0; i < count; i++) {
    u64 across = quotient(first + i, copy.blockCols), block = down * copy.gridCols + across;
    float x = loadFloat(dense(), p.dense, row * p.cols + first + i);
    if (pass() == Measure) {
      Range range = {asBits(larger(0, rule() == MinMax ? x : fabsf(x))), asBits(larger(0, -x))};
      // A stale look is harmless, and spares most elements of a large block the atomic.
      if (rule() == MinMax || range.high > static_cast<volatile u32*>(copy.highs)[block]) recordRange(copy, block, range);
      continue;
    }
    Scale scale = finalScale(p, copy, global, block, {});
    if (down * copy.blockRows.value == row && across * copy.blockCols.value == first + i) storeScale(copy, block, scale);
    float quad[4] = {divides() ? x / scale.factor : x * scale.factor};
    adjustQuad(quad, scale.zero);
    quads[0] |= (encodeQuad(quad) & 0xFF) << 8 * i;
  }
  if (pass() == Measure) return;
  storeCodes(copy.codes + row * p.rowBytes + (first >> packShift()), quads, count);
  storeGlobal(p, global);
}
