// RMSNorm or LayerNorm with weights in F32, after an optional addition to x. A group holds one row in registers.
#include "step.cuh"

constexpr u32 normSlots = 4;

template <class Visit>
DEVICE void eachQuad(const Params& p, Visit visit) {
  UNROLL for (u32 slot = 0; slot < normSlots; slot++) {
    if (slot == slots()) break;
    u32 col = 4 * (slot * threads() + threadIndex());
    visit(slot, Place{groupIndex(), col, int(p.cols - col)});
  }
}

template <class Visit>
DEVICE void eachValue(const Params& p, Visit visit) {
  eachQuad(p, [&](u32 slot, const Place& at) {
    UNROLL for (int i = 0; i < 4; i++) visit(slot, i, i < at.left);
  });
}

KERNEL(normalize) {
  const RowStep& s = p.step;
  Quad x[normSlots] = {}, others[normSlots] = {}, weights[normSlots] = {};
  float sum = 0, squares = 0;
  if (yields()) letSuccessorStart();
  eachQuad(p, [&](u32 slot, const Place& at) { weights[slot] = loadQuad(F32, {s.weight}, at); });  // which no kernel writes
  awaitPredecessor();
  eachQuad(p, [&](u32 slot, const Place& at) { x[slot] = loadQuad(dense(), s.x, at); });
  if (paired()) {
    eachQuad(p, [&](u32 slot, const Place& at) { others[slot] = loadQuad(otherType(), s.other, at); });
    eachValue(p, [&](u32 slot, int i, bool) { x[slot][i] += others[slot][i]; });
    eachQuad(p, [&](u32 slot, const Place& at) { storeQuad(dense(), s.x, at, x[slot]); });
  }
  if (centered()) {
    eachQuad(p, [&](u32 slot, const Place& at) { others[slot] = loadQuad(F32, {s.bias}, at); });
    eachValue(p, [&](u32 slot, int i, bool) { sum += x[slot][i]; });
    float mean = groupSum(sum) * p.constant;
    eachValue(p, [&](u32 slot, int i, bool live) { x[slot][i] -= live ? mean : 0; });
  }
  eachValue(p, [&](u32 slot, int i, bool) { squares = fmaf(x[slot][i], x[slot][i], squares); });
  float factor = roughInverseRoot(groupSum(squares) * p.constant + p.epsilon);
  eachValue(p, [&](u32 slot, int i, bool) { x[slot][i] = x[slot][i] * factor * weights[slot][i] + (centered() ? others[slot][i] : -0.0f); });
  eachQuad(p, [&](u32 slot, const Place& at) { storeQuad(result(), s.dst, at, x[slot]); });
}
