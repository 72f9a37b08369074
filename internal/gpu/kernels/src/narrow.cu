// Multiplies up to 32 rows of activations at a time, where reading the weights
// is the limit. Warps share out the steps, and never wait for each other: each
// streams its own records through a ring in shared memory, and fetches the
// activations of a step during the step before.
#include "product.cuh"

constexpr u32 maxTiles = 8, maxOctets = 4;

// Calls work for each tile and each 8 rows of x that a warp has sums for.
template <class Work>
DEVICE void eachOctet(u32 tile, Work work) {
  UNROLL for (u32 o = 0; o < (tile < maxTiles / 2 ? maxOctets : maxOctets / 2); o++) {
    if (8 * o < blockRows()) work(o);
  }
}

// A warp's steps: every warpsDeep-th of its group's, from layer on.
struct Turns {
  u32 warp, layer, steps;
};

// The weights on their way to a warp. A slot holds its records of one step, after lead bytes of
// others: a copy that starts inside a line makes twice the requests of the cache.
struct Ring {
  u8* slots;
  Gate* filled;
  const u8* source;
  u64 stride;
  u32 lead, bytes, left;  // left counts the steps not yet asked for

  MEMBER u8* slot(u32 i) const { return slots + i * slotBytes(); }

  MEMBER void refill(u32 i) {
    if (bulk()) {
      if (left > 0 && electOne()) announce(filled + i, bytes), streams() ? startStreamingCopy(slot(i), source, bytes, filled + i) : startBulkCopy(slot(i), source, bytes, filled + i);
    } else {
      u8* target = slot(i);
      ROLLED for (u32 at = 16 * laneIndex(); at < (left > 0 ? bytes : 0); at += 512) startCopy(target + at, source + at);
      endBatch();
    }
    source += stride, left -= left > 0;
  }

  MEMBER void await(u32 i, u32 parity) const {
    if (bulk()) return awaitGate(filled + i, parity);
    awaitBatch();
    warpBarrier();
  }
};

DEVICE Ring startRing(const Product& q, const Task& task, const Turns& turns, u32 firstTile, u32 tiles) {
  u32 lead = (task.tiles.first + firstTile) * recordBytes() % 128;
  Ring ring = {pool() + turns.warp * stages() * slotBytes(), gates() + turns.warp * stages(),
               task.weights + turns.layer * q.stepBytes + firstTile * recordBytes() - lead, warpsDeep() * q.stepBytes,
               lead, lead + tiles * recordBytes(), turns.steps};
  if (bulk()) {
    if (laneIndex() < stages()) initGate(ring.filled + laneIndex(), 1);
    fenceCopies();
    warpBarrier();
  }
  ROLLED for (u32 i = 0; i < stages(); i++) ring.refill(i);
  return ring;
}

// The activations on their way to a warp. They wait in registers or, if staged, where the sums
// leave too few of those, in shared memory. Rows past the block's last give sums that are dropped.
// A single row leaves seven in eight lanes idle, so those fetch the next seven steps.
struct Feed {
  const u8* source;
  Words<4>* staging;
  u64 rowBytes;
  int rows;  // from the first that this lane fetches
  u32 left;
  Words<4> next[maxOctets][2];

  MEMBER void fetch() {
    if (staged()) {
      // The pieces of odd rows swap with their neighbors, so that two rows use different banks.
      u8* target = reinterpret_cast<u8*>(staging + (laneIndex() ^ laneIndex() / 8 % 2));
      UNROLL for (int i = 0; i < 16; i += 4) {
        if (left > 0 && i < rows) startCopy(target + i * 2 * stepCols, source + i * rowBytes);
      }
    } else {
      eachOctet(0, [&](u32 o) {
        const Words<4>* place = reinterpret_cast<const Words<4>*>(source + 8 * o * rowBytes);
        if (single() ? laneIndex() / 4 >= left : left == 0 || int(8 * o) >= rows) return;
        next[o][0] = place[0];
        if (!exact()) next[o][1] = place[1];
      });
    }
    u32 steps = single() ? 8 : 1;
    source += steps * warpsDeep() * stepCols * (exact() ? 1 : 2), left -= min(left, steps);
  }

  MEMBER void take(u32 (&x)[maxOctets][8], u32 step) {
    if (staged()) {
      awaitCopies();
      warpBarrier();
      UNROLL for (u32 i = 0; i < 4; i++) next[i / 2][i % 2] = staging[i / 2 * 64 + ((2 * laneIndex() + i % 2) ^ laneIndex() / 4 % 2)];
      warpBarrier();
    }
    UNROLL for (u32 o = 0; o < maxOctets; o++) {
      UNROLL for (u32 i = 0; i < 8; i++) x[o][i] = next[o][i / 4].word[i % 4];
      if (o == 0 && single()) {
        UNROLL for (u32 i = 0; i < 8; i++) {
          if (i < 4 || !exact()) x[0][i] = shuffle(x[0][i], 4 * step + laneIndex() % 4);
        }
      }
      if (exact()) matchSignedBytes(x[o]);
    }
    if (!single() || step % 8 == 7) fetch();
  }
};

DEVICE Feed startFeed(const Product& q, const Task& task, const Turns& turns) {
  u32 size = exact() ? 1 : 2, row = laneIndex() / (staged() ? 8 : 4), col = staged() ? laneIndex() % 8 * 8 : laneIndex() % 4 * laneCols;
  u64 rowBytes = u64(q.steps) * stepCols * size;
  if (single()) col += row * warpsDeep() * stepCols, row = 0;
  u8* staging = pool() + workers() / 32 * stages() * slotBytes() + turns.warp * blockRows() * 2 * stepCols;
  Feed feed = {q.x + (task.rows.first + row) * rowBytes + (u64(task.steps.first + turns.layer) * stepCols + col) * size,
               reinterpret_cast<Words<4>*>(staging), rowBytes, int(task.rows.count - row), turns.steps};
  feed.fetch();
  return feed;
}

DEVICE void multiplyRecord(u32 (&sums)[maxOctets][4], u32 tile, const Decoder& d, const u8* records, const u32 (&x)[maxOctets][8]) {
  Strips strips = loadStrips(d, records, tile * recordBytes());
  UNROLL for (u32 half = 0; half < 2; half++) {
    u32 w[2][4];
    decodeHalf(w, d, strips, half);
    if (d.exact) {
      eachOctet(tile, [&](u32 o) { multiplyBytes(sums[o], w[0], x[o][2 * half], x[o][2 * half + 1]); });
      continue;
    }
    eachOctet(tile, [&](u32 o) {
      UNROLL for (u32 j = 0; j < 2; j++) multiplyHalves(sums[o], w[j], x[o][4 * half + 2 * j], x[o][4 * half + 2 * j + 1]);
    });
  }
}

KERNEL(narrow) {
  const Product& q = p.product;
  if (yields()) letSuccessorStart();
  Task task = locateTask(q);
  if (task.rows.count == 0) return;
  u32 warp = warpMax(threadIndex() / 32), layer = warp / warpsAcross(), firstTile = warp % warpsAcross() * warpTiles();
  u32 tiles = min(task.tiles.count - min(task.tiles.count, firstTile), warpTiles());
  Turns turns = {warp, layer, tiles > 0 ? (task.steps.count + warpsDeep() - 1 - layer) / warpsDeep() : 0};
  fetchOutputs(q, task);
  Ring ring = startRing(q, task, turns, firstTile, tiles);
  if (!grouped()) awaitPredecessor();
  Feed feed = startFeed(q, task, turns);

  Decoder decoder = newDecoder();
  u32 sums[maxTiles][maxOctets][4] = {};
  ROLLED for (u32 step = 0, slot = 0, parity = 0; step < turns.steps; step++) {
    u32 x[maxOctets][8];
    feed.take(x, step);
    ring.await(slot, parity);
    const u8* records = ring.slot(slot) + ring.lead;
    // A warp with fewer tiles multiplies what is left in its ring, and those sums are dropped.
    UNROLL for (u32 tile = 0; tile < maxTiles; tile++) {
      if (tile < warpTiles()) multiplyRecord(sums[tile], tile, decoder, records, x);
    }
    warpBarrier();
    ring.refill(slot);
    if (++slot == stages()) slot = 0, parity ^= 1;
  }

  barrier();
  UNROLL for (u32 tile = 0; tile < maxTiles; tile++) {
    if (tile < warpTiles()) eachOctet(tile, [&](u32 o) { shareSums(sums[tile][o], layer, firstTile + tile, 8 * o); });
  }
  finish(p, task);
}
