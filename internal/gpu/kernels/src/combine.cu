// Copies, subtracts or adds rows, which may be chosen by indices and weighted.
#include "step.cuh"

enum Combining : u32 { Gathering, Adding };

KERNEL(combine) {
  const RowStep& s = p.step;
  Place own = ownPlace(p), chosen = own;
  if (yields()) letSuccessorStart();
  awaitPredecessor();
  if (own.row >= p.rows) return;
  if (s.indices) chosen.row = s.indices[own.row];
  float weight = s.weight ? s.weight[own.row] : 1;
  Quad x = {}, other = {};
  if (s.kind == Adding) {
    x = loadQuad(dense(), s.x, own), other = loadQuad(result(), s.dst, chosen);
    UNROLL for (int i = 0; i < 4; i++) x[i] = other[i] + x[i] * weight;
    return storeQuad(result(), s.dst, chosen, x);
  }
  if (s.repeat > 1) chosen.row /= s.repeat;
  if (s.x.data) x = loadQuad(dense(), s.x, chosen);
  if (paired()) other = loadQuad(otherType(), s.other, own);
  UNROLL for (int i = 0; i < 4; i++) x[i] = (x[i] - other[i]) * weight;
  storeQuad(result(), s.dst, own, x);
}
