// What the steps of a model's block share. step.go and attention.go explain their parameters.
#pragma once
#include "formats.cuh"

// Four adjacent values. Unless the launch is ragged, they are aligned, and are there whole or not at all.
struct Quad {
  float value[4];
  MEMBER float& operator[](int i) { return value[i]; }
};

struct Place {
  u32 row, col;
  int left;  // the row's values from col on
};

// In a launch with a thread for each quad.
DEVICE Place ownPlace(const Params& p) {
  u64 index = u64(groupIndex()) * threads() + threadIndex(), row = quotient(index, p.perRow);
  u32 col = 4 * u32(index - row * p.perRow.value);
  return {u32(row), col, int(p.cols - col)};
}

// Loads four aligned BF16.
DEVICE Quad wholeQuad(const u16* place) {
  Words<2> pairs = *reinterpret_cast<const Words<2>*>(place);
  return {{widenLow(BF16, pairs.word[0]), widenHigh(BF16, pairs.word[0]), widenLow(BF16, pairs.word[1]), widenHigh(BF16, pairs.word[1])}};
}

// The type is F32 or BF16 in these two. What is past the row's end reads as 0.
DEVICE Quad loadQuad(Type type, const Operand& m, const Place& at) {
  u64 index = u64(at.row) * m.stride + at.col;
  Words<4> words = {};
  if (ragged()) {
    UNROLL for (int i = 0; i < 4; i++) {
      if (i < at.left) words.word[i] = type == F32 ? static_cast<const u32*>(m.data)[index + i] : u32(static_cast<const u16*>(m.data)[index + i]) << 16;
    }
  } else if (type == F32) {
    if (at.left > 0) words = static_cast<const Words<4>*>(m.data)[index / 4];
  } else {
    Words<2> pairs = at.left > 0 ? static_cast<const Words<2>*>(m.data)[index / 4] : Words<2>{};
    UNROLL for (int i = 0; i < 4; i++) words.word[i] = asBits(i % 2 ? widenHigh(BF16, pairs.word[i / 2]) : widenLow(BF16, pairs.word[i / 2]));
  }
  return {{asFloat(words.word[0]), asFloat(words.word[1]), asFloat(words.word[2]), asFloat(words.word[3])}};
}

DEVICE void storeQuad(Type type, const Operand& m, const Place& at, Quad x) {
  u64 index = u64(at.row) * m.stride + at.col;
  if (ragged()) {
    UNROLL for (int i = 0; i < 4; i++) {
      if (i < at.left) storeFloat(type == F32 ? F32 : BF16, m.data, index + i, x[i]);
    }
  } else if (at.left > 0 && type == F32) {
    static_cast<Words<4>*>(m.data)[index / 4] = {{asBits(x[0]), asBits(x[1]), asBits(x[2]), asBits(x[3])}};
  } else if (at.left > 0) {
    static_cast<Words<2>*>(m.data)[index / 4] = {{toBF16Pair(x[0], x[1]), toBF16Pair(x[2], x[3])}};
  }
}

DEVICE float minusInfinity() { return -asFloat(infinityBits); }

// Gives every thread of a group the values of all, combined.
template <class Combine>
DEVICE float acrossGroup(float value, float neutral, Combine with) {
  SHARED float perWarp[32];
  auto acrossWarp = [&] {
    UNROLL for (u32 i = 0; i < 5; i++) value = with(value, asFloat(shuffleXor(asBits(value), 1u << i)));
  };
  acrossWarp();
  if (threads() == 32) return value;
  u32 lane = threadIndex() % 32;
  barrier();  // the last call has been read
  if (lane == 0) perWarp[threadIndex() / 32] = value;
  barrier();
  value = lane < threads() / 32 ? perWarp[lane] : neutral;
  acrossWarp();
  return value;
}

DEVICE float groupSum(float value) {
  return acrossGroup(value, 0, [](float a, float b) { return a + b; });
}
