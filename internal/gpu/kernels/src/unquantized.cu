// Multiplies by BF16 weights, stored row by row. A group takes 16 outputs of 8*slots rows of x, and its
// warps take turns along the columns. Any order of columns will do, so a lane loads eight adjacent ones.
#include <matrix.cuh>

#include "step.cuh"

constexpr u32 denseWarps = 8, denseSlots = 4, denseSteps = 4, denseCols = 32 * denseSteps;

DEVICE Words<4> loadEight(const Params& p, u32 row, u32 col) {
  const u16* x = static_cast<const u16*>(p.step.x.data) + u64(row) * p.cols + col;
  Words<4> loaded = {};
  if (row >= p.rows || col >= p.cols) return loaded;
  if (!ragged()) return *reinterpret_cast<const Words<4>*>(x);
  UNROLL for (u32 i = 0; i < 8; i++) {
    if (col + i < p.cols) loaded.word[i / 2] |= u32(x[i]) << i % 2 * 16;
  }
  return loaded;
}

KERNEL(unquantized) {
  SHARED float parts[denseWarps][denseSlots * 128];
  const RowStep& s = p.step;
  u32 tile = quotient(groupIndex(), p.perRow), firstRow = (groupIndex() - tile * u32(p.perRow.value)) * 8 * slots();
  u32 warp = threadIndex() / 32, line = threadIndex() % 32 / 4, quarter = threadIndex() % 4, outputs = s.dst.stride;
  const u16* weights[2];
  UNROLL for (u32 i = 0; i < 2; i++) weights[i] = static_cast<const u16*>(s.other.data) + u64(min(16 * tile + 8 * i + line, outputs - 1)) * s.other.stride;
  u32 sums[denseSlots][4] = {};
  // A turn's weights are fetched during the turn before, and the first ones while the last kernel ends.
  Words<4> next[2 * denseSteps] = {};
  auto fetch = [&](u32 col) {
    if (col >= s.other.stride) return;
    UNROLL for (u32 i = 0; i < 2 * denseSteps; i++) next[i] = *reinterpret_cast<const Words<4>*>(weights[i % 2] + col + i / 2 * 32);
  };
  u32 col = warp * denseCols + 8 * quarter;
  fetch(col);
  awaitPredecessor();
  ROLLED for (; col < s.other.stride; col += denseWarps * denseCols) {
    Words<4> w[denseSteps][2];
    UNROLL for (u32 i = 0; i < 2 * denseSteps; i++) w[i / 2][i % 2] = next[i];
    fetch(col + denseWarps * denseCols);
    UNROLL for (u32 slot = 0; slot < denseSlots; slot++) {
      if (slot == slots()) break;
      UNROLL for (u32 step = 0; step < denseSteps; step++) {
        Words<4> x = loadEight(p, firstRow + 8 * slot + line, col + 32 * step);
        UNROLL for (u32 i = 0; i < 4; i += 2) {
          multiplyHalves(sums[slot], {w[step][0].word[i], w[step][1].word[i], w[step][0].word[i + 1], w[step][1].word[i + 1]}, x.word[i], x.word[i + 1]);
        }
      }
    }
  }
  UNROLL for (u32 i = 0; i < 4 * denseSlots; i++) {
    if (i / 4 < slots()) parts[warp][(i / 4 * 8 + 2 * quarter + i % 2) * 16 + i % 4 / 2 * 8 + line] = asFloat(sums[i / 4][i % 4]);
  }
  barrier();
  ROLLED for (u32 i = threadIndex(); i < slots() * 128; i += threads()) {
    u32 row = firstRow + i / 16, output = 16 * tile + i % 16;
    if (row >= p.rows || output >= outputs) continue;
    float sum = s.bias ? s.bias[output] : 0;
    UNROLL for (u32 part = 0; part < denseWarps; part++) sum += parts[part][i];
    storeFloat(BF16, s.dst.data, u64(row) * outputs + output, sum);
  }
}
