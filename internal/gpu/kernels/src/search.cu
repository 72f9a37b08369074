// Picks the scale of least squared error. Each thread tries one candidate on one
// block, summing in the order that internal/engine fixes; a block's threads read
// the same elements at the same time. With one candidate and no elements, this
// also gives the blocks of an empty matrix their scales.
#include "runs.cuh"

constexpr u32 searchPiece = 4096, errorLanes = 8, searchThreads = 256;
constexpr float searchMargin = 1 - 0x1p-12f, searchFloor = 0x1p-120f;

DEVICE float candidate(const Params& p, float usual, float step) {
  if (twoLevel()) return decodeE4M3(min(max(int(encodeE4M3(usual)) + int(step), 1), 126));
  return clampKeepingNaN(roundTo(scaleType(), usual * step), p.leastScale, p.greatestScale);
}

struct Trial {
  Divider divider;
  float zero, scale;
};

DEVICE float pieceError(const Params& p, const Trial& trial, u64 start, int length) {
  float sums[errorLanes] = {};
  ROLLED for (int done = 0; done < length; done += errorLanes) {
    UNROLL for (int half = 0; half < 2; half++) {
      int count = length - done - 4 * half;
      Run run = loadRun(p, start + done + 4 * half, count);
      float original[4], x[4];
      widenQuad(original, run, 0);
      UNROLL for (int i = 0; i < 4; i++) x[i] = original[i];
      scaleQuad(x, trial.divider);
      adjustQuad(x, trial.zero);
      decodeQuad(x, encodeQuad(x), 8);
      UNROLL for (int i = 0; i < 4; i++) {
        float difference = original[i] - (x[i] - trial.zero) * trial.scale;
        if (i < count) sums[4 * half + i] += difference * difference;
      }
    }
  }
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

DEVICE float blockError(const Params& p, const Copy& copy, const Trial& trial, u64 block) {
  u64 down = quotient(block, p.perRow), top = down * copy.blockRows.value;
  u64 left = (block - down * copy.gridCols) * copy.blockCols.value;
  u64 bottom = min(top + copy.blockRows.value, p.rows), right = min(left + copy.blockCols.value, p.cols);
  float error = 0;
  ROLLED for (u64 row = top; row < bottom; row++) {
    ROLLED for (u64 col = left; col < right; col += searchPiece) {
      error += pieceError(p, trial, row * p.cols + col, min(u64(searchPiece), right - col));
    }
  }
  return error;
}

KERNEL(search) {
  SHARED float errors[searchThreads];
  const Copy& copy = p.copy[0];
  u32 perGroup = searchThreads / p.candidates, team = threadIndex() / p.candidates, mine = threadIndex() % p.candidates;
  u64 block = u64(groupIndex()) * perGroup + team;
  bool active = team < perGroup && block < p.count;
  awaitPredecessor();
  if (skipped(p)) return;

  Global global = loadGlobal(p);
  storeGlobal(p, global);
  Scale scale = {};
  if (active) {
    Range range = recordedRange(p, copy, block);
    scale = deriveScale(p, global, range);
    if (p.candidates == 1) storeScale(copy, block, scale);
    if (mine > 0) {
      scale.stored = candidate(p, scale.stored, p.steps[mine - 1]);
      scale.factor = factorOf(global, scale.stored);
    }
    Divider divider = newDivider(scale.factor, asFloat(max(range.high, range.low)));
    errors[threadIndex()] = blockError(p, copy, {divider, scale.zero, combinedScale(scale.stored, global.stored)}, block);
  }
  barrier();
  if (!active || p.candidates == 1) return;

  const float* tried = errors + team * p.candidates;
  float threshold = tried[0] * searchMargin - searchFloor;
  u32 winner = 0;
  ROLLED for (u32 i = 1; i < p.candidates; i++) {
    if (tried[i] < threshold) threshold = tried[i], winner = i;
  }
  if (mine == winner) copy.chosen[block] = winner ? scale.stored : 0;
}
