// Quantizes blocks that span rows, and makes the row-wise and the column-wise
// copy from one read. A group of threads holds a tile of 128 by 128 elements,
// each thread one run in each of four adjacent rows. A cell is the part of a
// block inside the tile; blocks larger than the tile take two launches.
#include "runs.cuh"

constexpr u32 tileShift = 7, tileSize = 1 << tileShift, maxCells = 1024;

struct Cells {
  u32 rowShift, colShift;  // each is 0, or 4 and more
  u32* values;             // first the largest magnitude, then the factor
};

DEVICE u32 cellCount(const Cells& c) { return 1u << (2 * tileShift - c.rowShift - c.colShift); }

DEVICE u32& cellAt(const Cells& c, u32 row, u32 col) {
  // Single columns are interleaved, so that neighboring threads use different banks.
  u32 across = c.colShift ? col >> c.colShift : (col & (runLength() - 1)) << (tileShift - runShift()) | col >> runShift();
  return c.values[row >> c.rowShift << (tileShift - c.colShift) | across];
}

DEVICE void measureColumns(const Cells& c, const Run (&runs)[maxSlots], u32 row, u32 col) {
  Run peaks = {};
  withOrder([&](Type type, bool skipNaN) {
    UNROLL for (int w = 0; w < (type == F32 ? 16 : 8); w++) {
      UNROLL for (const Run& run : runs) peaks.word[w] = largerWord(type, skipNaN, peaks.word[w], magnitudes(type, run.word[w]));
    }
  });
  u32 *first = &cellAt(c, row, col), stride = tileSize >> runShift();
  UNROLL for (u32 q = 0; q < maxQuads; q++) {
    if (q >= runQuads()) break;
    float x[4];
    widenQuad(x, peaks, q);
    UNROLL for (int j = 0; j < 4; j++) raiseAtomically(first + (4 * q + j) * stride, asBits(x[j]));
  }
}

DEVICE void measureRows(const Cells& c, const u32 (&peaks)[maxSlots], u32 row, u32 col) {
  u32 tall = max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
  UNROLL for (int i = 0; i < maxSlots; i++) {
    if (i > 0 && c.rowShift) continue;
    u32 peak = laneMax(c.rowShift ? tall : peaks[i], c.colShift - runShift());
    if ((col & ((1u << c.colShift) - 1)) == 0) raiseAtomically(&cellAt(c, row + i, col), peak);
  }
}

DEVICE void deriveCells(const Params& p, const Copy& copy, const Cells& c, const Global& global, u64 top, u64 left) {
  ROLLED for (u32 i = threadIndex(); i < cellCount(c); i += threads()) {
    u32 row = i >> (tileShift - c.colShift) << c.rowShift, col = (i << c.colShift) % tileSize;
    if (top + row >= p.rows || left + col >= p.cols) continue;
    u64 down = (top + row) >> c.rowShift, across = (left + col) >> c.colShift;
    bool leads = true;
    if (split()) {
      down = quotient(top + row, copy.blockRows), across = quotient(left + col, copy.blockCols);
      leads = down * copy.blockRows.value == top + row && across * copy.blockCols.value == left + col;
    }
    u64 block = down * copy.gridCols + across;
    u32& cell = cellAt(c, row, col);
    if (pass() == Measure) {
      recordRange(copy, block, {cell, 0});
      continue;
    }
    Scale scale = finalScale(p, copy, global, block, {cell, 0});
    if (leads) storeScale(copy, block, scale);
    cell = asBits(scale.factor);
  }
}

DEVICE void encodeRun(u8* target, const Cells& c, const Run& run, int width, u32 peak, u32 row, u32 col) {
  const u32* factors = &cellAt(c, row, col);
  u32 stride = tileSize >> runShift();
  Divider divider = newDivider(asFloat(*factors), asFloat(peak));
  writeRun(target, run, width, 0, [&](float (&x)[4], int quad) {
    if (c.colShift) return scaleQuad(x, divider);
    bool divide = divides();
    UNROLL for (int j = 0; j < 4; j++) {
      float factor = asFloat(factors[(4 * quad + j) * stride]);
      x[j] = divide ? x[j] / factor : x[j] * factor;
    }
  });
}

struct Corner {
  u64 top, left;
};

DEVICE Corner locateTile(const Params& p, u32 group) {
  u32 tile = inOrder(group);
  u64 down = quotient(tile, p.perRow);
  return {down * tileSize, (tile - down * p.perRow.value) * tileSize};
}

DEVICE void prefetchTile(const Params& p, Corner corner, u32 row, u32 col) {
  UNROLL for (int i = 0; i < maxSlots; i++) {
    if (corner.top + row + i < p.rows && corner.left + col < p.cols) prefetch(elementAt(p, (corner.top + row + i) * p.cols + corner.left + col));
  }
}

KERNEL(tiles) {
  SHARED u32 values[2][maxCells];
  // Calls work for the first copy and, with the cells' sides swapped, for any second.
  auto eachCopy = [&](auto work) {
    u32 k = 0;
    ROLLED do {
      work(p.copy[k], Cells{k ? cellColShift() : cellRowShift(), k ? cellRowShift() : cellColShift(), values[k]});
    } while (++k < copies());
  };
  Corner corner = locateTile(p, groupIndex());
  u64 top = corner.top, left = corner.left;
  u32 row = (threadIndex() >> (tileShift - runShift())) * maxSlots, col = (threadIndex() << runShift()) % tileSize;
  int width = min(u64(tileSize), p.cols - left) - col, height = min(u64(tileSize), p.rows - top) - row;
  if (groupIndex() < p.eagerGroups) prefetchTile(p, corner, row, col);
  awaitPredecessor();
  if (skipped(p)) return;

  Run runs[maxSlots];
  UNROLL for (int i = 0; i < maxSlots; i++) runs[i] = loadRun(p, (top + row + i) * p.cols + left + col, i < height ? width : 0);
  // While this tile is worked on, no load of its threads is in flight; a later tile's can be.
  u32 later = groupIndex() + p.lookahead;
  if (later < groupCount()) prefetchTile(p, locateTile(p, later), row, col);
  Global global = loadGlobal(p);
  eachCopy([&](const Copy&, const Cells& c) {
    ROLLED for (u32 i = threadIndex(); i < cellCount(c); i += threads()) c.values[i] = 0;
  });
  barrier();

  u32 peaks[maxSlots];
  UNROLL for (int i = 0; i < maxSlots; i++) peaks[i] = measureRun(runs[i]).high;
  if (pass() != Encode) {
    eachCopy([&](const Copy&, const Cells& c) { c.colShift ? measureRows(c, peaks, row, col) : measureColumns(c, runs, row, col); });
  }
  barrier();
  eachCopy([&](const Copy& copy, const Cells& c) { deriveCells(p, copy, c, global, top, left); });
  if (pass() == Measure) return;
  barrier();

  eachCopy([&](const Copy& copy, const Cells& c) {
    u8* target = copy.codes + (top + row) * p.rowBytes + ((left + col) >> packShift());
    UNROLL for (int i = 0; i < maxSlots; i++) {
      if (i < height && width > 0) encodeRun(target + i * p.rowBytes, c, runs[i], width, peaks[i], row + i, col);
    }
  });
  storeGlobal(p, global);
}
