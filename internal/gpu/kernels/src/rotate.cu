// The rope by itself and in place, for calibration, which looks at keys. A group takes one head of one token.
#include "cache.cuh"

KERNEL(rotate) {
  const Attention& a = p.attention;
  u16* head = a.dst + u64(groupIndex()) * keyDim();
  awaitPredecessor();
  float turned = turnAt(a, groupIndex() / queryHeads(), threadIndex()).of(head);
  barrier();
  if (threadIndex() < keyDim()) storeFloat(BF16, head, threadIndex(), turned);
}
