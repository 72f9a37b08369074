// The host's twin of kernels/src/matrix.cuh. Copies and products are done at once.
#pragma once
#include <cstring>

#include "params.cuh"

constexpr u32 sharedCapacity = 227 << 10;
alignas(128) inline u8 sharedBytes[sharedCapacity + 1024];

DEVICE u8* sharedMemory() { return sharedBytes; }
DEVICE u32 shuffle(u32 value, u32 lane) { return shareInWarp(value)[lane % 32]; }
DEVICE void warpBarrier() { shareInWarp(0); }
DEVICE bool arrivesLast(u32* counter, u32 count) { return (*counter = (*counter + 1) % count) == 0; }
DEVICE Words<4> loadFresh(const Words<4>* place) { return *place; }

DEVICE u32 permuteSigned(u32 low, u32 high, u32 selector) {
  u32 bytes = permute(low, high, selector);
  for (int i = 0; i < 4; i++) {
    if (selector >> 4 * i & 8) bytes = (bytes & ~(0xFFu << 8 * i)) | (bytes >> (8 * i + 7) & 1) * 0xFF << 8 * i;
  }
  return bytes;
}

DEVICE u32 repeatHalf(u32 pair, u32 high) { return u16(pair >> 16 * high) * 0x10001u; }
DEVICE u32 blend(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }

// Adds to a lane's four sums. w has four words for each lane, and x(row, i) is word i of the eight in a row.
template <class Activations>
DEVICE void addProducts(bool bytes, u32 (&sums)[4], const u32* w, u32 stride, Activations x) {
  u32 lane = threadIndex() % 32;
  for (u32 j = 0; j < 4; j++) {
    double sum = 0;
    for (u32 i = 0; i < 8; i++) {
      u32 a = w[(lane / 4 * 4 + i % 4) * stride + i / 4 * 2 + j / 2], b = x(lane % 4 * 2 + j % 2, i);
      for (u32 at = 0; at < 32; at += bytes ? 8 : 16) sum += bytes ? int8_t(a >> at) * int8_t(b >> at) : fromHalf(a >> at) * fromHalf(b >> at);
    }
    sums[j] = bytes ? sums[j] + int(sum) : asBits(float(asFloat(sums[j]) + sum));
  }
}

DEVICE void multiplyInWarp(bool bytes, u32 (&sums)[4], const u32 (&w)[4], u32 x0, u32 x1) {
  u32 mine[] = {w[0], w[1], w[2], w[3], x0, x1};
  const u32* all = shareInWarp(mine, 6);
  addProducts(bytes, sums, all, 6, [&](u32 row, u32 i) { return all[(4 * row + i % 4) * 6 + 4 + i / 4]; });
}

DEVICE void multiplyHalves(u32 (&sums)[4], const u32 (&w)[4], u32 x0, u32 x1) { multiplyInWarp(false, sums, w, x0, x1); }
DEVICE void multiplyBytes(u32 (&sums)[4], const u32 (&w)[4], u32 x0, u32 x1) { multiplyInWarp(true, sums, w, x0, x1); }

template <size_t octets>
DEVICE void multiplyTogether(bool bytes, u32 (&sums)[octets][4], const u32 (&w)[4], const u8* x) {
  const u32* all = shareInWarp(w, 4);
  for (u32 o = 0; o < octets; o++) {
    addProducts(bytes, sums[o], all, 4, [&](u32 row, u32 i) { return reinterpret_cast<const u32*>(x)[(i / 4 * 8 * octets + 8 * o + row) * 4 + i % 4]; });
  }
}

DEVICE void loadSquares(u32 (&pairs)[4], const u8* row, bool transposing) {
  const Words<4> mine = *reinterpret_cast<const Words<4>*>(row);
  const u32 *rows = shareInWarp(mine.word, 4), line = threadIndex() % 32 / 4, quarter = threadIndex() % 4;
  for (u32 square = 0; square < 4; square++) {
    auto at = [&](u32 i, u32 j) { return u16(rows[(8 * square + i) * 4 + j / 2] >> j % 2 * 16); };
    pairs[square] = transposing ? join(at(2 * quarter, line), at(2 * quarter + 1, line)) : rows[(8 * square + line) * 4 + quarter];
  }
}

DEVICE void startCopy(u8* target, const u8* source) { *reinterpret_cast<Words<4>*>(target) = *reinterpret_cast<const Words<4>*>(source); }
DEVICE void endBatch() {}
DEVICE void awaitBatch() {}
DEVICE void awaitCopies() {}

struct Gate {
  int bytes;
  u32 threads : 12, missing : 12, parity : 1;
};

DEVICE void updateGate(Gate* gate, u32 arrivals, int bytes) {
  gate->missing -= arrivals, gate->bytes += bytes;
  if (gate->missing == 0 && gate->bytes == 0) gate->missing = gate->threads, gate->parity ^= 1;
  noteProgress();
}

DEVICE void initGate(Gate* gate, u32 threads) { *gate = {0, threads, threads, 0}; }
DEVICE void arrive(Gate* gate) { updateGate(gate, 1, 0); }
DEVICE void announce(Gate* gate, u32 bytes) { updateGate(gate, 1, bytes); }

DEVICE void awaitGate(Gate* gate, u32 parity) {
  while (gate->parity == parity) letOthersRun();
}

DEVICE void startBulkCopy(u8* target, const u8* source, u32 bytes, Gate* gate) {
  for (u32 i = 0; i < bytes; i += 16) startCopy(target + i, source + i);
  updateGate(gate, 0, -int(bytes));
}

DEVICE void startStreamingCopy(u8* target, const u8* source, u32 bytes, Gate* gate) { startBulkCopy(target, source, bytes, gate); }
DEVICE bool electOne() { return threadIndex() % 32 == 0; }
DEVICE void giveUpRegisters() {}
DEVICE void takeRegisters() {}
DEVICE void fenceCopies() {}
DEVICE void beginProducts() {}
DEVICE void endProducts() {}
template <int inFlight>
DEVICE void awaitProducts() { warpBarrier(); }
DEVICE void settle(u32&) {}
