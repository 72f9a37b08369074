// What the kernels of attention share. A cache has an entry for each position and key head: the rotated key and then the
// value, in BF16, each padded with zeros to a multiple of 16 elements.
#pragma once
#include <matrix.cuh>

#include "step.cuh"

DEVICE u32 keySteps() { return (keyDim() + 15) / 16; }
DEVICE u32 valueSteps() { return (valueDim() + 15) / 16; }
DEVICE u32 entryLength() { return 16 * (keySteps() + valueSteps()); }

DEVICE u16* entryAt(const Token& token, u64 position, u32 keyHead) {
  return token.cache + (position * keyHeads() + keyHead) * entryLength();
}

// What the rope does to one element of a row's queries and keys. It has no branch, so that the loads of several overlap.
struct Turn {
  u32 own, partner;
  bool there, turns;
  float cosine, sine;

  // Gives 0 in the padding.
  MEMBER float of(const u16* head) const {
    float x = loadFloat(BF16, head, own), turned = x * cosine + loadFloat(BF16, head, partner) * sine;
    return turns ? turned : there ? x : 0;
  }
};

DEVICE Turn turnAt(const Attention& a, u32 row, u32 col) {
  u32 place = col - ropeStart();
  bool turns = place < 2 * ropePairs(), second = adjacent() ? place % 2 : place >= ropePairs();
  u32 apart = adjacent() ? 1 : ropePairs(), pair = adjacent() ? place / 2 : place - second * ropePairs();
  const float* angle = a.angles + u64(row) * 2 * ropePairs() + pair;
  float cosine = turns ? angle[0] : 0, sine = turns ? angle[ropePairs()] : 0;
  return {min(col, keyDim() - 1), turns ? second ? col - apart : col + apart : 0, col < keyDim(), turns, cosine, second ? sine : -sine};
}

DEVICE u32 firstSeen(const Attention& a, u32 position) { return a.window && position >= a.window ? position + 1 - a.window : 0; }

// cap * tanh(score / cap).
DEVICE float capped(const Params& p, float score) { return p.cap * (2 * roughSigmoid(score * (2 / p.cap)) - 1); }

// Weights are relative to the greatest score so far.
struct Softmax {
  float greatest, total;
};

// The start is finite, since a window can hide a whole tile from a row.
DEVICE Softmax emptySoftmax() { return {-1e30f, 0}; }

// Four lanes share a row of scores.
template <class Combine>
DEVICE float acrossRow(float value, Combine with) {
  UNROLL for (u32 mask = 1; mask < 4; mask *= 2) value = with(value, asFloat(shuffleXor(asBits(value), mask)));
  return value;
}

DEVICE float rowMax(float value) {
  return acrossRow(value, [](float a, float b) { return maxSkippingNaN(a, b); });
}

DEVICE float rowSum(float value) {
  return acrossRow(value, [](float a, float b) { return a + b; });
}

DEVICE float inverseTotal(const Attention& a, u32 head, Softmax s) { return 1 / (s.total + (a.sinks ? roughExp(a.sinks[head] - s.greatest) : 0)); }
