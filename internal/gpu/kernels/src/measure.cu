// The sum of squares and the largest magnitude of a row, which one group takes.
#include "step.cuh"

KERNEL(measure) {
  const RowStep& s = p.step;
  float squares = 0, peak = 0;
  awaitPredecessor();
  for (u32 col = threadIndex(); col < u32(p.cols); col += threads()) {
    float x = loadFloat(dense(), s.x.data, u64(groupIndex()) * s.x.stride + col);
    squares += x * x, peak = maxKeepingNaN(peak, fabsf(x));
  }
  squares = groupSum(squares), peak = acrossGroup(peak, 0, [](float a, float b) { return maxKeepingNaN(a, b); });
  if (threadIndex() < 2) storeFloat(F32, s.dst.data, 2 * groupIndex() + threadIndex(), threadIndex() == 0 ? squares : peak);
}
