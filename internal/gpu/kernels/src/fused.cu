// Computes RMSNorm or SwiGLU, and stores the values or quantizes them while they
// are still in registers. A team of threads holds a row, or under SwiGLU a piece
// of one, in runs of 32 bytes. The values do not depend on what is done with them.
#include "nibbles.cuh"

constexpr u32 fusedSlots = 2, fusedWords = 8;

// One of a thread's runs. Past the end of its piece or of the matrix it repeats the last
// one, so that loads need no branch, but is not live: it neither counts nor is stored.
struct Slot {
  u32 row, run;
  bool live;
};

// Where a slot is in a matrix whose rows are stride runs apart or, if ragged, stride elements.
DEVICE u8* locate(void* base, const Slot& slot, u32 stride) {
  if (ragged()) return static_cast<u8*>(base) + u64(slot.row) * stride * (32 >> runShift()) + u64(slot.run) * 32;
  return static_cast<u8*>(base) + u64(slot.row * stride + slot.run) * 32;
}

DEVICE u32 halvesIn(const Params& p, const Slot& slot) { return (u32(p.cols) - (slot.run << runShift())) * (16 >> runShift()); }

DEVICE Run loadValues(const Params& p, const Slot& slot, const u8* source) {
  Run run = {};
  if (ragged()) {
    u32 halves = halvesIn(p, slot);
    UNROLL for (u32 i = 0; i < 2 * fusedWords; i++) {
      if (i < halves) run.word[i / 2] |= u32(reinterpret_cast<const u16*>(source)[i]) << i % 2 * 16;
    }
  } else {
    Words<4> first = reinterpret_cast<const Words<4>*>(source)[0], second = reinterpret_cast<const Words<4>*>(source)[1];
    UNROLL for (int i = 0; i < 4; i++) run.word[i] = first.word[i], run.word[4 + i] = second.word[i];
  }
  return run;
}

DEVICE void storeValues(const Params& p, const Slot& slot, u8* target, const Run& run) {
  if (ragged()) {
    u32 halves = slot.live ? halvesIn(p, slot) : 0;
    UNROLL for (u32 i = 0; i < 2 * fusedWords; i++) {
      if (i < halves) reinterpret_cast<u16*>(target)[i] = run.word[i / 2] >> i % 2 * 16;
    }
  } else if (slot.live) {
    UNROLL for (int v = 0; v < 2; v++) {
      reinterpret_cast<Words<4>*>(target)[v] = {{run.word[4 * v], run.word[4 * v + 1], run.word[4 * v + 2], run.word[4 * v + 3]}};
    }
  }
}

// Replaces each x by T(T(change(x)) * factor).
template <class Change>
DEVICE void changeAndMultiply(Run& run, const Run& factors, Change change) {
  if (dense() == F32) {
    UNROLL for (u32 i = 0; i < fusedWords; i++) run.word[i] = asBits(change(asFloat(run.word[i])) * asFloat(factors.word[i]));
    return;
  }
  withHalfType([&](Type type) {
    UNROLL for (u32 i = 0; i < fusedWords; i++) {
      u32 changed = narrowPair(type, change(widenLow(type, run.word[i])), change(widenHigh(type, run.word[i])));
      run.word[i] = multiplyPair(changed, factors.word[i]);
    }
  });
}

DEVICE void add(Run& run, const Run& other) {
  bool wide = dense() == F32;
  u32 ones = dense() == F16 ? 0x3C003C00 : 0x3F803F80;
  UNROLL for (u32 i = 0; i < fusedWords; i++) {
    run.word[i] = wide ? asBits(asFloat(run.word[i]) + asFloat(other.word[i])) : fmaPair(run.word[i], ones, other.word[i]);
  }
}

DEVICE float sumOfSquares(const Run& run) {
  float sum = 0;
  UNROLL for (u32 q = 0; q < maxQuads; q++) {
    if (q == 2 && dense() == F32) break;
    float x[4];
    widenQuad(x, run, q);
    UNROLL for (float value : x) sum = fmaf(value, value, sum);
  }
  return sum;
}

DEVICE float laneSum(float value, u32 shift) {
  UNROLL for (u32 i = 0; i < 5; i++) {
    if (i < shift) value += asFloat(shuffleXor(asBits(value), 1u << i));
  }
  return value;
}

DEVICE float teamSum(float value, u32* perWarp) {
  value = laneSum(value, teamShift());
  return teamShift() <= 5 ? value : laneSum(asFloat(shareAmongWarps(asBits(value), perWarp)), teamShift() - 5);
}

template <class Work>
DEVICE void eachSlot(Work work) {
  UNROLL for (u32 i = 0; i < fusedSlots; i++) {
    if (i < slots()) work(i);
  }
}

DEVICE bool readsOther() { return fusion() == AddAndNorm || fusion() == SwiGLU; }

DEVICE void loadInputs(Run (&runs)[fusedSlots], Run (&others)[fusedSlots], const Params& p, const Slot (&at)[fusedSlots]) {
  const auto& f = p.fused;
  if (groupIndex() < p.eagerGroups) {
    eachSlot([&](u32 i) {
      prefetch(locate(p.dense, at[i], f.stride));
      if (readsOther()) prefetch(locate(f.other, at[i], f.stride));
    });
  }
  awaitPredecessor();
  eachSlot([&](u32 i) {
    const u8* source = locate(p.dense, at[i], f.stride);
    runs[i] = loadValues(p, at[i], source);
    if (readsOther()) others[i] = loadValues(p, at[i], locate(f.other, at[i], f.stride));
    // With one input, too few loads are in flight while a row is worked on. A later row's can be.
    if (fusion() == Norm && groupIndex() < f.lookers) prefetch(source + f.lookahead);
  });
}

DEVICE void normalize(Run (&runs)[fusedSlots], const Run (&residuals)[fusedSlots], const Params& p, const Slot (&at)[fusedSlots], u32* perWarp) {
  const auto& f = p.fused;
  bool known = pass() == Encode && fusion() == Norm;  // with a residual, taking the first pass's factor measured slower
  float sum = -0.0f, factor = known ? f.factors[at[0].row] : 0;
  eachSlot([&](u32 i) {
    if (readsOther()) add(runs[i], residuals[i]);
    if (readsOther() && pass() != Measure) storeValues(p, at[i], locate(f.other, at[i], f.stride), runs[i]);
    float squares = sumOfSquares(runs[i]);
    sum += at[i].live ? squares : 0;
  });
  Run weights[fusedSlots] = {};
  eachSlot([&](u32 i) { weights[i] = loadValues(p, at[i], locate(f.weight, at[i], 0)); });
  if (!known) factor = roughInverseRoot(teamSum(sum, perWarp) * f.inverseCols + f.epsilon);
  if (pass() == Measure && fusion() == Norm && at[0].live && at[0].run == 0) f.factors[at[0].row] = factor;
  eachSlot([&](u32 i) {
    if (i == 0 || at[i].live) changeAndMultiply(runs[i], weights[i], [&](float x) { return x * factor; });
  });
}

KERNEL(fused) {
  SHARED u32 perWarp[2][32];
  const Copy& copy = p.copy[0];
  const auto& f = p.fused;
  u32 team = inOrder(groupIndex()) * (threads() >> teamShift()) + (threadIndex() >> teamShift());
  u32 piece = min(team, u32(p.count) - 1), lane = threadIndex() & ((1u << teamShift()) - 1);
  u32 row = flat() ? piece : quotient(piece, p.perRow), first = flat() ? 0 : (piece - row * u32(p.perRow.value)) * slots() << teamShift();
  Slot at[fusedSlots];
  UNROLL for (u32 i = 0; i < fusedSlots; i++) {
    u32 run = first + lane + (i << teamShift());
    at[i] = {row, min(run, f.rowRuns - 1), run < f.rowRuns && team == piece};
  }
  Run runs[fusedSlots] = {}, others[fusedSlots] = {};
  loadInputs(runs, others, p, at);
  if (fusion() == SwiGLU) eachSlot([&](u32 i) { changeAndMultiply(runs[i], others[i], [](float x) { return x * roughSigmoid(x); }); });
  if (fusion() <= AddAndNorm) normalize(runs, others, p, at, perWarp[0]);
  if (pass() == Keep) return eachSlot([&](u32 i) { storeValues(p, at[i], locate(f.values, at[i], ragged() ? p.cols : f.rowRuns), runs[i]); });

  Global global = pass() == Measure ? Global{} : loadGlobal(p);
  u32 peaks[fusedSlots] = {};
  eachSlot([&](u32 i) {
    u32 peak = measureRun(runs[i]).high;
    peaks[i] = at[i].live ? peak : 0;
  });
  bool wholeRows = cellColShift() == 0;
  Scale scale = {};
  if (wholeRows) {
    u32 peak = teamMax(max(peaks[0], peaks[1]), perWarp[1]);
    if (pass() == Measure) return lane == 0 ? raiseAtomically(copy.highs, peak) : void();
    scale = deriveScale(p, global, {peak, 0});
    if (lane == 0 && at[0].live) storeScale(copy, row, scale);
  }
  eachSlot([&](u32 i) {
    u32 blockShift = cellColShift() - runShift();
    if (!wholeRows) scale = deriveScale(p, global, {laneMax(peaks[i], blockShift), 0});
    if (!at[i].live) return;
    if (!wholeRows && (lane & ((1u << blockShift) - 1)) == 0) storeScale(copy, row * u32(copy.gridCols) + (at[i].run >> blockShift), scale);
    u8* target = copy.codes + u64(row * f.rowRuns + at[i].run) * (runLength() >> packShift());
    if (writeNibbles(target, runs[i], asFloat(peaks[i]), scale.factor)) return;
    Divider divider = newDivider(scale.factor, asFloat(peaks[i]));
    writeRun(target, runs[i], runLength(), 0, [&](float (&x)[4], int) { scaleQuad(x, divider); });
  });
  storeGlobal(p, global);
}
