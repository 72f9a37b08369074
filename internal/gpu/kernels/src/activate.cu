// The activation between an MLP's products.
#include "step.cuh"

enum Activation : u32 { SiLU, TanhGELU, SquaredReLU, ClampedSwiGLU };

DEVICE float activated(const Params& p, float gate, float up) {
  switch (p.step.kind) {
    case SiLU:
      return gate * roughSigmoid(gate) * up;
    case TanhGELU:
      return gate * roughSigmoid(1.595769122f * gate * (1 + 0.044715f * gate * gate)) * up;
    case SquaredReLU:
      return gate < 0 ? 0 : gate * gate * up;
    default:
      gate = gate > p.cap ? p.cap : gate;
      return gate * roughSigmoid(p.constant * gate) * ((up > p.cap ? p.cap : up < -p.cap ? -p.cap : up) + 1);
  }
}

KERNEL(activate) {
  const RowStep& s = p.step;
  Place at = ownPlace(p);
  if (yields()) letSuccessorStart();
  awaitPredecessor();
  if (at.row >= p.rows) return;
  Quad gate = loadQuad(BF16, s.x, at), up = paired() ? loadQuad(BF16, s.other, at) : Quad{{1, 1, 1, 1}};
  UNROLL for (int i = 0; i < 4; i++) gate[i] = activated(p, gate[i], up[i]);
  storeQuad(BF16, s.dst, at, gate);
}
