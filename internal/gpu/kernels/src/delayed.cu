// Ends a step of delayed scaling: sets the multiplier from the history, then
// rotates the history. It runs as one group of threads.
#include "formats.cuh"

KERNEL(delayed) {
  SHARED u32 peak;
  float* history = p.delayed.history;
  u64 length = p.delayed.length;
  if (threadIndex() == 0) peak = 0;
  awaitPredecessor();
  float newest = history[0], mine = newest;
  ROLLED for (u64 start = 0; start < length; start += threads()) {
    u64 i = start + threadIndex();
    float next = i + 1 < length ? history[i + 1] : newest;
    barrier();
    if (i < length) history[i] = i == 0 ? 0 : next;
    if (!p.delayed.mostRecent) mine = fmaxf(mine, next);
  }
  raiseAtomically(&peak, asBits(mine));
  barrier();
  float a = asFloat(peak);
  if (threadIndex() == 0 && a > 0 && a <= largestF32) *p.global = fminf(p.max / a, largestF32);
}
