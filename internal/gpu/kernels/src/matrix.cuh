// The instructions of products: tensor cores and asynchronous copies. Like
// machine.cuh, this has a twin in the emulator.
#pragma once
#include "params.cuh"

// The memory that the launch asks for.
DEVICE u8* sharedMemory() {
  extern __shared__ __align__(128) u8 memory[];
  return memory;
}

DEVICE u32 sharedAddress(const void* place) { return __cvta_generic_to_shared(place); }
DEVICE u32 shuffle(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
DEVICE void warpBarrier() { __syncwarp(); }
DEVICE void barrierAmong(u32 threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// Reports whether this is the last of count callers, and then leaves the counter at 0.
// What each caller's group wrote before a barrier is visible to the last.
DEVICE bool arrivesLast(u32* counter, u32 count) {
  __threadfence();
  bool last = atomicInc(counter, count - 1) == count - 1;
  __threadfence();
  return last;
}

// Reads what another group wrote during this launch.
DEVICE Words<4> loadFresh(const Words<4>* place) {
  uint4 loaded = __ldcg(reinterpret_cast<const uint4*>(place));
  return {{loaded.x, loaded.y, loaded.z, loaded.w}};
}

DEVICE u32 repeatHalf(u32 pair, u32 high) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  return join(halves[high], halves[high]);
}

// permute, where the top bit of a selector's digit asks for the byte's sign instead.
DEVICE u32 permuteSigned(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// The bits of a where the mask is set, and of b elsewhere.
DEVICE u32 blend(u32 mask, u32 a, u32 b) {
  asm("lop3.b32 %0, %1, %0, %2, 0xCA;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// A warp adds the product of 16 rows of weights and 8 of activations, 32 bytes long, to its sums.
#define WARP_PRODUCT(name, shape)                                                                       \
  DEVICE void name(u32 (&sums)[4], const u32 (&w)[4], u32 x0, u32 x1) {                                 \
    asm("mma.sync.aligned." shape " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"              \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                    \
        : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x0), "r"(x1));                                \
  }
WARP_PRODUCT(multiplyHalves, "m16n8k16.row.col.f32.{{half}}.{{half}}.f32")
WARP_PRODUCT(multiplyBytes, "m16n8k32.row.col.s32.s8.s8.s32")

// A warp loads four squares of 8 by 8 halves from shared memory. Each lane names a row, and gets a pair of each square.
DEVICE void loadSquares(u32 (&pairs)[4], const u8* row, bool transposing) {
#define LOAD_SQUARES(how)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(sharedAddress(row)) : "memory")
  if (transposing) {
    LOAD_SQUARES(".trans");
  } else {
    LOAD_SQUARES("");
  }
}

// A thread's copies of 16 bytes to shared memory form batches. Awaiting leaves stages-1 of them in flight.
DEVICE void startCopy(u8* target, const u8* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(sharedAddress(target)), "l"(__cvta_generic_to_global(source)) : "memory");
}
DEVICE void endBatch() { asm volatile("cp.async.commit_group;" ::: "memory"); }
DEVICE void awaitBatch() { asm volatile("cp.async.wait_group {{stages}}-1;" ::: "memory"); }
DEVICE void awaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The rest is Hopper's alone.

// Is true in one lane. Unlike a test of the lane's index, the compiler knows that.
DEVICE bool electOne() {
  u32 elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.u32 %0, 1, 0, one; } // sm_90a" : "+r"(elected));
  return elected;
}

// Of five sets of four warps, which start with 96 registers, one gives and the others take.
DEVICE void giveUpRegisters() { asm volatile("setmaxnreg.dec.sync.aligned.u32 32; // sm_90a"); }
DEVICE void takeRegisters() { asm volatile("setmaxnreg.inc.sync.aligned.u32 112; // sm_90a"); }

// A gate opens, and starts its next round, once so many threads have arrived and the bytes they announced are in.
using Gate = u64;

DEVICE void initGate(Gate* gate, u32 threads) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1; // sm_90a" ::"r"(sharedAddress(gate)), "r"(threads) : "memory");
}

// Orders a thread's use of shared memory before that of the copy engine.
DEVICE void fenceCopies() { asm volatile("fence.proxy.async.shared::cta; // sm_90a" ::: "memory"); }

DEVICE void arrive(Gate* gate) { asm volatile("mbarrier.arrive.shared.b64 _, [%0]; // sm_90a" ::"r"(sharedAddress(gate)) : "memory"); }

DEVICE void announce(Gate* gate, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; // sm_90a" ::"r"(sharedAddress(gate)), "r"(bytes) : "memory");
}

DEVICE void awaitGate(Gate* gate, u32 parity) {
  asm volatile(
      "{ .reg .pred open; // sm_90a\n"
      "again: mbarrier.try_wait.parity.shared.b64 open, [%0], %1; // sm_90a\n"
      "@!open bra again; } // sm_90a" ::"r"(sharedAddress(gate)), "r"(parity) : "memory");
}

DEVICE void startBulkCopy(u8* target, const u8* source, u32 bytes, Gate* gate) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]; // sm_90a"
               ::"r"(sharedAddress(target)), "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(sharedAddress(gate)) : "memory");
}

// The same for bytes that are read once, which the L2 cache then drops before any others.
DEVICE void startStreamingCopy(u8* target, const u8* source, u32 bytes, Gate* gate) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; // sm_90a\n"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy; } // sm_90a"
               ::"r"(sharedAddress(target)), "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(sharedAddress(gate)) : "memory");
}

// Four warps multiply together, without waiting. Their products form batches too.
DEVICE void beginProducts() { asm volatile("wgmma.fence.sync.aligned; // sm_90a" ::: "memory"); }
DEVICE void endProducts() { asm volatile("wgmma.commit_group.sync.aligned; // sm_90a" ::: "memory"); }
template <int inFlight>
DEVICE void awaitProducts() { asm volatile("wgmma.wait_group.sync.aligned %0; // sm_90a" ::"n"(inFlight) : "memory"); }
// Keeps the compiler from reading a sum before the wait.
DEVICE void settle(u32& sum) { asm volatile("" : "+r"(sum)::"memory"); }

#define SUMS4(i) "+r"(sums[i][0]), "+r"(sums[i][1]), "+r"(sums[i][2]), "+r"(sums[i][3])
#define SUMS16(i) SUMS4(i), SUMS4(i + 1), SUMS4(i + 2), SUMS4(i + 3)
#define TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define FIRST_TEN "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"

// x is 32 bytes of each row: the first 16 of all rows, then the second.
#define GROUP_PRODUCT(rows, operands, ...)                                                                          \
  DEVICE void multiplyTogether(bool bytes, u32 (&sums)[rows / 8][4], const u32 (&w)[4], const u8* x) {              \
    u64 descriptor = u64(8) << 32 | (rows << 16) + (sharedAddress(x) >> 4);                                         \
    if (bytes) {                                                                                                    \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k32.s32.s8.s8 " operands ", 1; // sm_90a"             \
                   : __VA_ARGS__ : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(descriptor));                    \
    } else {                                                                                                        \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.{{half}}.{{half}} " operands                  \
                   ", 1, 1, 1, 0; // sm_90a"                                                                        \
                   : __VA_ARGS__ : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(descriptor));                    \
    }                                                                                                               \
  }
GROUP_PRODUCT(32, FIRST_TEN ",%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20", SUMS16(0))
GROUP_PRODUCT(64, FIRST_TEN TEN(1) TEN(2) ",%30,%31}, {%32,%33,%34,%35}, %36", SUMS16(0), SUMS16(4))
GROUP_PRODUCT(128, FIRST_TEN TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) ",%60,%61,%62,%63}, {%64,%65,%66,%67}, %68",
              SUMS16(0), SUMS16(4), SUMS16(8), SUMS16(12))
