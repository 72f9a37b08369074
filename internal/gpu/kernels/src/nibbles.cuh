// Quick ways to encode a run of 16 halves in E2M1, for which Hopper has no instruction.
// The code of y is the least of 2y, y+2, y/2+4 and 7, each rounded to an integer by adding a large number.
#pragma once
#include "runs.cuh"

// Scaling BF16 by a power of two is exact, so that goes a pair at a time.
DEVICE void writeByPairs(u8* target, const Run& run, float factor) {
  u32 twofold = toBF16Pair(2 * factor, 2 * factor), once = toBF16Pair(factor, factor), half = toBF16Pair(factor / 2, factor / 2);
  auto encode = [&](u32 pair) {
    u32 y = magnitudePair(pair), low = minBF16Pair(fmaPair(y, twofold, 0x43004300), fmaPair(y, once, 0x43024302));
    return minBF16Pair(minBF16Pair(low, fmaPair(y, half, 0x43044304)), 0x43074307);
  };
  u32 quads[maxQuads];
  UNROLL for (u32 q = 0; q < maxQuads; q++) {
    u32 a = run.word[2 * q], b = run.word[2 * q + 1];
    quads[q] = permute(encode(a), encode(b), 0x6420) | (permute(a, b, 0x7531) >> 4 & 0x08080808);
  }
  storeCodes(target, quads, 4 * maxQuads);
}

// Every scaled magnitude must be below 7, so that none needs clamping.
DEVICE void writeUnclamped(u8* target, const Run& run, float factor) {
  constexpr float large = 0x1p23f;
  Words<2> codes;
  UNROLL for (u32 half = 0; half < 2; half++) {
    float x[2][4];
    UNROLL for (u32 q = 0; q < 2; q++) widenQuad(x[q], run, 2 * half + q);
    u32 magnitudes = 0;
    UNROLL for (int i = 7; i >= 0; i--) {
      float y = fabsf(x[i / 4][i % 4]) * factor;
      magnitudes = 16 * magnitudes + min(min(asBits(fmaf(y, 2, large)), asBits(y + (large + 2))), asBits(fmaf(y, 0.5f, large + 4)));
    }
    const u32* words = run.word + 4 * half;
    u32 low = permute(words[0], words[1], 0x7531), high = permute(words[2], words[3], 0x7531);
    u32 signs = (permute(low, high, 0x6420) >> 4 & 0x08080808) | (permute(low, high, 0x7531) & 0x80808080);
    codes.word[half] = magnitudes - 0x11111111 * asBits(large) + signs;
  }
  *reinterpret_cast<Words<2>*>(target) = codes;
}

// Reports whether one of the two fits the recipe and the run, whose peak must show any NaN.
DEVICE bool writeNibbles(u8* target, const Run& run, float peak, float factor) {
  if (elem() != E2M1 || dense() == F32 || skipsNaN() || plusZero()) return false;
  if (dense() == BF16 && (rule() == Exponent || rule() == RoundUp) && !tiesToZero()) {
    if (!(peak <= largestF32 && factor < 0x1p127f)) return false;
    writeByPairs(target, run, factor);
  } else {
    if (!twoLevel() || divides() || work() == WorkInput || !(peak * factor < 7 && factor > 0)) return false;
    writeUnclamped(target, run, factor);
  }
  return true;
}
