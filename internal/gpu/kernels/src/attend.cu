// Causal attention for one token, on the tensor cores. A group takes up to eight heads that share their
// keys, 128 elements of their values, and every splits-th tile of the positions that the token sees.
// Each warp has a running softmax of its own. The group joins those, and the last group the groups'.
//
// A single token is not in the cache yet. The earlier ones are, so they are read while the token is still being made.
#include "cache.cuh"

constexpr u32 attendWarps = 8, warpTokens = 16, tileTokens = attendWarps * warpTokens, partCols = 128;

// A share is one head's weighted sums of values over some positions, and then its Softmax.
constexpr u32 shareQuads = partCols / 4 + 1;

// Lane 4g+t of a warp.
DEVICE u32 laneLine() { return threadIndex() % 32 / 4; }
DEVICE u32 laneQuarter() { return threadIndex() % 4; }

// Shared memory has every warp's shares, and then in BF16 the queries and a single token's key, what rounding
// left of them, and its value. The queries' rests fill the rows of a tensor-core operand that no head takes.
DEVICE Words<4>* warpShares(u32 warp) { return reinterpret_cast<Words<4>*>(sharedMemory()) + warp * blockRows() * shareQuads; }
DEVICE u32 queryLength() { return (16 * keySteps() + 31) & ~31; }
DEVICE u16* queryOf(u32 head) { return reinterpret_cast<u16*>(warpShares(attendWarps)) + head * queryLength(); }
DEVICE u16* ownKey() { return queryOf(blockRows()); }
DEVICE u16* restOf(u32 head) { return queryOf(blockRows() + 1 + head); }
DEVICE u16* ownValue() { return restOf(blockRows() + 1); }

struct Item {
  u32 index, row, keyHead, firstHead, heads, firstCol;
  Token token;
};

DEVICE u32 valueParts() { return (16 * valueSteps() + partCols - 1) / partCols; }

DEVICE Item locateItem(const Attention& a) {
  u32 perKey = queryHeads() / keyHeads(), headParts = (perKey + blockRows() - 1) / blockRows();
  u32 index = groupIndex() / a.splits, headPart = index / valueParts(), key = headPart / headParts;
  u32 row = a.firstRow + key / keyHeads(), keyHead = key % keyHeads(), skipped = headPart % headParts * blockRows();
  // No kernel writes the tokens.
  return {index, row, keyHead, keyHead * perKey + skipped, min(perKey - skipped, blockRows()), index % valueParts() * partCols, a.tokens[row]};
}

// Half of the threads take the even heads and half the odd ones. The key comes after the last.
DEVICE void shareToken(const Attention& a, const Item& item) {
  constexpr u32 mostEach = 5;
  u64 own = u64(item.row) * keyHeads() + item.keyHead;
  const u16 *queries = a.query + (u64(item.row) * queryHeads() + item.firstHead) * keyDim(), *key = a.key + own * keyDim();
  u32 odd = threadIndex() / partCols, count = blockRows() + single();
  ROLLED for (u32 start = 0; start < max(keyDim(), valueDim()); start += partCols) {
    u32 col = start + threadIndex() % partCols;
    u16 value = single() && col < valueDim() ? a.value[own * valueDim() + col] : 0;
    Turn turn = turnAt(a, item.row, col);
    float x[mostEach] = {};
    UNROLL for (u32 i = 0; i < mostEach; i++) {
      if (u32 head = 2 * i + odd; 2 * i < count) x[i] = turn.of(head < blockRows() ? queries + min(head, item.heads - 1) * keyDim() : key);
    }
    UNROLL for (u32 i = 0; i < mostEach; i++) {
      if (u32 head = 2 * i + odd; head < count && col < queryLength()) {
        storeFloat(BF16, queryOf(head), col, x[i]), storeFloat(BF16, restOf(head), col, x[i] - roundTo(BF16, x[i]));
      }
    }
    if (odd) ownValue()[col] = value;
  }
}

DEVICE Words<4> eightAt(const u16* place, bool wanted = true) { return wanted ? *reinterpret_cast<const Words<4>*>(place) : Words<4>{}; }

DEVICE void rememberToken(const Item& item) {
  u32 col = 8 * threadIndex(), keyLength = 16 * keySteps();
  u16* entry = entryAt(item.token, item.token.position, item.keyHead);
  if (col < entryLength()) *reinterpret_cast<Words<4>*>(entry + col) = eightAt(col < keyLength ? ownKey() + col : ownValue() + col - keyLength);
}

// A warp's 16 positions, of which count are there. The others might hold NaN, so they repeat the last.
struct Tile {
  const u8* entries;
  u32 count;
  Words<4> keys[4][2], values[4][2];

  MEMBER const u16* entry(u32 i) const { return reinterpret_cast<const u16*>(entries + min(i, count - 1) * (2 * keyHeads() * entryLength())); }

  MEMBER void fillCache() const {
    ROLLED for (u32 i = threadIndex() % 2 * 64; count > 0 && i < entryLength(); i += 128) prefetch(entry(threadIndex() % 32 / 2) + i);
  }

  // A sum does not care for the order of its terms, so a lane loads eight adjacent ones.
  MEMBER void loadKeys(u32 firstCol) {
    UNROLL for (u32 i = 0; i < 8; i++) {
      u32 col = firstCol + i / 2 * 32 + 8 * laneQuarter();
      keys[i / 2][i % 2] = eightAt(entry(i % 2 * 8 + laneLine()) + col, keySteps() % 8 == 0 || col < 16 * keySteps());
    }
  }

  MEMBER void loadValues(u32 firstCol) {
    UNROLL for (u32 i = 0; i < 8; i++) {
      u32 col = firstCol + i % 2 * 64 + 8 * laneLine();
      const u16* value = entry(i / 4 * 8 + 2 * laneQuarter() + i / 2 % 2) + 16 * keySteps();
      values[i / 2][i % 2] = eightAt(value + col, valueSteps() % 8 == 0 || col < 16 * valueSteps());
    }
  }
};

DEVICE Tile tileAt(const Item& item, u32 first, u32 end) {
  return {reinterpret_cast<const u8*>(entryAt(item.token, first, item.keyHead)), end - min(first, end)};
}

// A warp's sums. Lane 4g+t has the softmax of head g over its own positions, and of heads 2t and 2t+1
// the elements from 8g and from 64+8g on.
struct Mixture {
  Softmax softmax;
  u32 sums[2][4][4];
};

// Leaves lane 4g+t the scores of head g at positions 2t, 2t+1, 8+2t and 9+2t. The first keys must be loaded.
DEVICE Quad scoresOf(const Params& p, Tile& tile) {
  u32 scores[2][4] = {};
  ROLLED for (u32 start = 0; start < queryLength(); start += partCols) {
    if (start > 0 && tile.count > 0) tile.loadKeys(start);
    UNROLL for (u32 step = 0; step < 4; step++) {
      if (start + 32 * step >= queryLength()) break;
      u32 col = start + 32 * step + 8 * laneQuarter(), head = min(laneLine(), blockRows() - 1);
      Words<4> query = eightAt(queryOf(head) + col), rest = eightAt(restOf(head) + col);
      UNROLL for (u32 i = 0; i < 4; i++) {
        u32 at = i / 2 * 2;
        const u32* key = tile.keys[step][i % 2].word + at;
        multiplyHalves(scores[i % 2], {query.word[at], rest.word[at], query.word[at + 1], rest.word[at + 1]}, key[0], key[1]);
      }
    }
  }
  Quad x;
  UNROLL for (u32 i = 0; i < 4; i++) x[i] = (asFloat(scores[i / 2][i % 2]) + asFloat(scores[i / 2][2 + i % 2])) * p.constant;
  if (p.cap > 0) {
    UNROLL for (float& score : x.value) score = capped(p, score);
  }
  UNROLL for (u32 i = 0; i < 4; i++) {
    if (i / 2 * 8 + 2 * laneQuarter() + i % 2 >= tile.count) x[i] = minusInfinity();
  }
  return x;
}

DEVICE void mixIn(Mixture& m, const Tile& tile, Quad x) {
  float greatest = m.softmax.greatest;
  UNROLL for (float score : x.value) greatest = maxSkippingNaN(greatest, score);
  greatest = rowMax(greatest);
  float fade = roughExp(m.softmax.greatest - greatest);
  UNROLL for (float& score : x.value) score = roughExp(score - greatest);
  m.softmax = {greatest, m.softmax.total * fade + (x[0] + x[1]) + (x[2] + x[3])};

  u32 fades[2] = {shuffle(asBits(fade), 8 * laneQuarter()), shuffle(asBits(fade), 8 * laneQuarter() + 4)};
  UNROLL for (u32 i = 0; i < 8; i++) {
    if (64 * (i / 4) >= 16 * valueSteps()) break;
    u32(&sums)[4] = m.sums[i / 4][i % 4], turned[4];
    UNROLL for (u32 j = 0; j < 4; j++) {
      sums[j] = asBits(asFloat(sums[j]) * asFloat(fades[j % 2]));
      turned[j] = permute(tile.values[j / 2 * 2][i / 4].word[i % 4], tile.values[j / 2 * 2 + 1][i / 4].word[i % 4], j % 2 ? 0x7632 : 0x5410);
    }
    multiplyHalves(sums, turned, toBF16Pair(x[0], x[1]), toBF16Pair(x[2], x[3]));
  }
}

DEVICE Words<4> quadOf(Softmax s) { return {{asBits(s.greatest), asBits(s.total), 0, 0}}; }

DEVICE void leaveShares(Words<4>* shares, const Mixture& m) {
  Softmax softmax = {m.softmax.greatest, rowSum(m.softmax.total)};
  if (laneQuarter() == 0 && laneLine() < blockRows()) shares[laneLine() * shareQuads + shareQuads - 1] = quadOf(softmax);
  UNROLL for (u32 i = 0; i < 8; i++) {
    u32 odd = i / 4, head = 2 * laneQuarter() + odd;
    const u32(*sums)[4] = m.sums[i / 2 % 2] + i % 2 * 2;
    if (head < blockRows()) shares[head * shareQuads + i / 2 % 2 * 16 + 2 * laneLine() + i % 2] = {{sums[0][odd], sums[0][2 + odd], sums[1][odd], sums[1][2 + odd]}};
  }
}

// Four sums of a share.
struct Joined {
  Softmax softmax;
  Quad sums;
};

// A warp makes one head's share of the single token itself.
DEVICE Joined ownShare(const Params& p, const Item& item, u32 head) {
  float score = 0;
  ROLLED for (u32 col = 4 * (threadIndex() % 32); col < queryLength(); col += partCols) {
    Quad query = wholeQuad(queryOf(head) + col), rest = wholeQuad(restOf(head) + col), key = wholeQuad(ownKey() + col);
    UNROLL for (int i = 0; i < 4; i++) score = fmaf(query[i] + rest[i], key[i], score);
  }
  UNROLL for (u32 mask = 1; mask < 32; mask *= 2) score += asFloat(shuffleXor(asBits(score), mask));
  score *= p.constant;
  return {{p.cap > 0 ? capped(p, score) : score, 1}, wholeQuad(ownValue() + item.firstCol + 4 * (threadIndex() % 32))};
}

// A warp adds count shares of one head, which lie a group's shares apart.
template <class Load>
DEVICE Joined joinShares(Joined all, const Words<4>* shares, u32 count, Load load) {
  constexpr u32 batch = attendWarps;
  ROLLED for (u32 first = 0; first < count; first += batch) {
    Words<4> sums[batch], ends[batch];
    float greatest = all.softmax.greatest;
    UNROLL for (u32 i = 0; i < batch; i++) {
      const Words<4>* share = shares + min(first + i, count - 1) * blockRows() * shareQuads;
      sums[i] = load(share + threadIndex() % 32), ends[i] = load(share + shareQuads - 1);
      greatest = maxSkippingNaN(greatest, asFloat(ends[i].word[0]));
    }
    float fade = roughExp(all.softmax.greatest - greatest);
    all.softmax = {greatest, all.softmax.total * fade};
    UNROLL for (float& sum : all.sums.value) sum *= fade;
    UNROLL for (u32 i = 0; i < batch; i++) {
      float weight = first + i < count ? roughExp(asFloat(ends[i].word[0]) - greatest) : 0;
      all.softmax.total = fmaf(asFloat(ends[i].word[1]), weight, all.softmax.total);
      UNROLL for (u32 j = 0; j < 4; j++) all.sums[j] = fmaf(asFloat(sums[i].word[j]), weight, all.sums[j]);
    }
  }
  return all;
}

// Joins the shares of an item's groups in the last of them to finish, and reports whether this is that one.
DEVICE bool joinGroups(Joined& joined, const Attention& a, const Item& item, u32 groups) {
  SHARED bool last;
  u32 head = threadIndex() / 32, lane = threadIndex() % 32;
  Words<4>*all = a.partials + (u64(item.index) * a.splits * blockRows() + head) * shareQuads, *own = all + groupIndex() % a.splits * blockRows() * shareQuads;
  if (head < item.heads) own[lane] = {{asBits(joined.sums[0]), asBits(joined.sums[1]), asBits(joined.sums[2]), asBits(joined.sums[3])}};
  if (head < item.heads && lane == 0) own[shareQuads - 1] = quadOf(joined.softmax);
  barrier();
  if (threadIndex() == 0) last = arrivesLast(a.arrivals + item.index, groups);
  barrier();
  if (last && head < item.heads) joined = joinShares({emptySoftmax()}, all, groups, [](const Words<4>* place) { return loadFresh(place); });
  return last;
}

KERNEL(attend) {
  constexpr u32 tilesAhead = 3;
  const Attention& a = p.attention;
  if (yields()) letSuccessorStart();
  Item item = locateItem(a);
  u32 warp = threadIndex() / 32, split = groupIndex() % a.splits, stride = a.splits * tileTokens;
  u32 oldest = firstSeen(a, item.token.position), end = item.token.position + !single();
  u32 first = oldest + split * tileTokens, tiles = (end - oldest + tileTokens - 1) / tileTokens;
  if (split > 0 && split >= tiles) return;
  if (!single()) awaitPredecessor();
  Tile tile = tileAt(item, first += warp * warpTokens, end);
  if (tile.count > 0) tile.loadKeys(0), tile.loadValues(item.firstCol);
  ROLLED for (u32 i = 1; i <= tilesAhead; i++) tileAt(item, first + i * stride, end).fillCache();
  if (single()) awaitPredecessor();
  shareToken(a, item);
  barrier();

  Mixture mixture = {emptySoftmax()};
  mixIn(mixture, tile, scoresOf(p, tile));
  ROLLED while ((first += stride) < end) {
    // Beside the sums, there are registers for keys or for values.
    tile = tileAt(item, first, end);
    tile.loadKeys(0);
    tileAt(item, first + tilesAhead * stride, end).fillCache();
    Quad scores = scoresOf(p, tile);
    tile.loadValues(item.firstCol);
    mixIn(mixture, tile, scores);
  }
  leaveShares(warpShares(warp), mixture);
  Joined joined = {emptySoftmax()};
  if (single() && split == 0) {
    rememberToken(item);  // as do the groups of the key's other items, with the same values
    if (warp < item.heads) joined = ownShare(p, item, warp);
  }
  barrier();
  if (warp < item.heads) joined = joinShares(joined, warpShares(0) + warp * shareQuads, attendWarps, [](const Words<4>* place) { return *place; });
  u32 groups = min(tiles, a.splits);
  if ((groups > 1 && !joinGroups(joined, a, item, groups)) || warp >= item.heads) return;
  float inverse = inverseTotal(a, item.firstHead + warp, joined.softmax);
  u16* dst = a.dst + (u64(item.row) * queryHeads() + item.firstHead + warp) * valueDim();
  UNROLL for (u32 i = 0; i < 4; i++) {
    if (u32 col = item.firstCol + 4 * (threadIndex() % 32) + i; col < valueDim()) storeFloat(BF16, dst, col, joined.sums[i] * inverse);
  }
}
