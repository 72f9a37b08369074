// Causal attention for successive tokens of one sequence, on the tensor cores. A group takes one head
// of 64 tokens, 16 to a warp, and goes through the cache 64 positions at a time with a running softmax.
#include "cache.cuh"
#include "fragment.cuh"

constexpr u32 promptTile = 64, mostKeySteps = 12, mostValueSteps = 8;

// Shared memory has two tiles of cache entries, which take turns. The queries pass through the second.
DEVICE u32 entryRuns() { return entryLength() / 8; }
DEVICE u32 entryStride() { return 16 * (entryRuns() + 1); }
DEVICE u8* entryTile(u32 turn) { return sharedMemory() + turn % 2 * promptTile * entryStride(); }

// Positions from end on are unwritten, and might hold NaN, so they repeat the last.
DEVICE void fetchEntries(u8* tile, const Token& token, u32 keyHead, u32 first, u32 end) {
  ROLLED for (u32 i = threadIndex(); i < promptTile * entryRuns() && first < end; i += threads()) {
    u32 entry = i / entryRuns(), run = i % entryRuns();
    startCopy(tile + entry * entryStride() + 16 * run, reinterpret_cast<const u8*>(entryAt(token, min(first + entry, end - 1), keyHead) + 8 * run));
  }
}

// A thread turns one element of eight rows at a time, whose latencies overlap.
DEVICE void shareQueries(const Attention& a, u32 head, u32 firstRow, u32 rows) {
  constexpr u32 batch = 8;
  ROLLED for (u32 i = threadIndex(); i < promptTile / batch * 16 * keySteps(); i += threads()) {
    u32 top = i / (16 * keySteps()) * batch, col = i % (16 * keySteps());
    float x[batch];
    UNROLL for (u32 j = 0; j < batch; j++) {
      u32 row = firstRow + min(top + j, rows - 1);
      x[j] = turnAt(a, row, col).of(a.query + (u64(row) * queryHeads() + head) * keyDim());
    }
    UNROLL for (u32 j = 0; j < batch; j++) storeFloat(BF16, entryTile(1) + (top + j) * entryStride(), col, x[j]);
  }
}

// Turns the scores of one of a lane's two rows into weights, and returns what earlier ones fade by.
DEVICE float weighScores(const Params& p, u32 (&scores)[8][4], u32 half, u32 first, u32 position, Softmax& softmax) {
  float x[16], greatest = softmax.greatest;
  UNROLL for (u32 i = 0; i < 16; i++) x[i] = asFloat(scores[i / 2][2 * half + i % 2]) * p.constant;
  if (p.cap > 0) {
    UNROLL for (float& score : x) score = capped(p, score);
  }
  u32 oldest = firstSeen(p.attention, position);
  UNROLL for (u32 i = 0; i < 16; i++) {
    if (first + i / 2 * 8 + threadIndex() % 4 * 2 + i % 2 - oldest > position - oldest) x[i] = minusInfinity();
    greatest = maxSkippingNaN(greatest, x[i]);
  }
  greatest = rowMax(greatest);
  float fade = roughExp(softmax.greatest - greatest);
  softmax = {greatest, softmax.total * fade};
  UNROLL for (u32 i = 0; i < 16; i++) {
    float weight = roughExp(x[i] - greatest);
    softmax.total += weight, scores[i / 2][2 * half + i % 2] = asBits(weight);
  }
  return fade;
}

KERNEL(prompt) {
  const Attention& a = p.attention;
  // The last tokens see the most, and go first.
  u32 head = groupIndex() % queryHeads(), top = (groupCount() - 1 - groupIndex()) / queryHeads() * promptTile, keyHead = head / (queryHeads() / keyHeads());
  u32 firstRow = a.firstRow + top, rows = min(u32(p.rows) - top, promptTile), warpTop = threadIndex() / 32 * 16, line = warpTop + threadIndex() % 32 / 4;
  awaitPredecessor();
  Token token = a.tokens[firstRow];
  u32 first = firstSeen(a, token.position), end = token.position + rows;
  fetchEntries(entryTile(0), token, keyHead, first, end);
  shareQueries(a, head, firstRow, rows);
  barrier();
  u32 queries[mostKeySteps][4] = {}, mixed[2 * mostValueSteps][4] = {};
  UNROLL for (u32 i = 0; i < mostKeySteps; i++) {
    if (i < keySteps()) loadFragment(queries[i], entryTile(1) + warpTop * entryStride() + 32 * i, entryStride(), false, false);
  }

  Softmax softmax[2] = {emptySoftmax(), emptySoftmax()};
  ROLLED for (u32 turn = 0; first < end; turn++, first += promptTile) {
    awaitCopies();
    barrier();
    fetchEntries(entryTile(turn + 1), token, keyHead, first + promptTile, end);
    u32 scores[8][4] = {}, right[4];
    UNROLL for (u32 step = 0; step < mostKeySteps; step++) {
      if (step == keySteps()) break;
      UNROLL for (u32 i = 0; i < 4; i++) {
        loadFragment(right, entryTile(turn) + 16 * i * entryStride() + 32 * step, entryStride(), true, false);
        multiplyFragments(scores[2 * i], scores[2 * i + 1], queries[step], right);
      }
    }
    float fades[2];
    UNROLL for (u32 half = 0; half < 2; half++) {
      fades[half] = weighScores(p, scores, half, first, min(u32(token.position) + line + 8 * half, end - 1), softmax[half]);
    }
    u32 weights[4][4];
    UNROLL for (u32 i = 0; i < 16; i++) weights[i / 4][i % 4] = toBF16Pair(asFloat(scores[i / 2][i % 2 * 2]), asFloat(scores[i / 2][i % 2 * 2 + 1]));
    UNROLL for (u32 step = 0; step < mostValueSteps; step++) {
      if (step == valueSteps()) break;
      UNROLL for (u32 i = 0; i < 8; i++) mixed[2 * step + i / 4][i % 4] = asBits(asFloat(mixed[2 * step + i / 4][i % 4]) * fades[i % 4 / 2]);
      UNROLL for (u32 i = 0; i < 4; i++) {
        loadFragment(right, entryTile(turn) + 16 * i * entryStride() + 32 * (keySteps() + step), entryStride(), true, true);
        multiplyFragments(mixed[2 * step], mixed[2 * step + 1], weights[i], right);
      }
    }
  }

  UNROLL for (u32 half = 0; half < 2; half++) {
    softmax[half].total = rowSum(softmax[half].total);
    float inverse = inverseTotal(a, head, softmax[half]);
    u16* dst = a.dst + (u64(firstRow + line + 8 * half) * queryHeads() + head) * valueDim();
    UNROLL for (u32 i = 0; i < 4 * mostValueSteps; i++) {
      u32 col = i / 2 * 8 + threadIndex() % 4 * 2 + i % 2;
      if (i / 4 < valueSteps() && line + 8 * half < rows && col < valueDim()) storeFloat(BF16, dst, col, asFloat(mixed[i / 2][2 * half + i % 2]) * inverse);
    }
  }
}
