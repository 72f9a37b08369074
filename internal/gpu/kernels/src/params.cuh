// What Go tells a kernel: settings when it is compiled, parameters at each launch.
// variant.go and params.go are the other side, and explain each name.
#pragma once
#include <machine.cuh>

#include "enums.cuh"

SETTING(Type, dense)
SETTING(Type, elem)
SETTING(u32, elemBits)
SETTING(u32, elemMantissa)
SETTING(int, elemBias)
SETTING(u32, elemMaxBits)
SETTING(u32, elemNaN)
SETTING(int, elemOffset)
SETTING(u32, packShift)
SETTING(Type, scaleType)
SETTING(Rule, rule)
SETTING(Store, store)
SETTING(Work, work)
SETTING(Guard, guard)
SETTING(bool, divides)
SETTING(bool, skipsNaN)
SETTING(bool, truncates)
SETTING(bool, plusZero)
SETTING(bool, tiesToZero)
SETTING(bool, pow2)
SETTING(bool, bounded)
SETTING(bool, searches)
SETTING(bool, converters)

SETTING(Pass, pass)
SETTING(u32, threads)
SETTING(u32, runShift)
SETTING(u32, slots)
SETTING(u32, teamShift)
SETTING(u32, cellRowShift)
SETTING(u32, cellColShift)
SETTING(u32, copies)
SETTING(bool, ragged)
SETTING(bool, flat)
SETTING(bool, split)
SETTING(bool, perColumn)
SETTING(bool, skewed)
SETTING(Fusion, fusion)

SETTING(u32, scaleBytes)
SETTING(u32, stepScales)
SETTING(u32, recordBytes)
SETTING(Type, result)
SETTING(bool, exact)
SETTING(bool, grouped)
SETTING(bool, bulk)
SETTING(bool, streams)
SETTING(bool, staged)
SETTING(bool, yields)
SETTING(bool, single)
SETTING(u32, blockRows)
SETTING(u32, warpTiles)
SETTING(u32, warpsAcross)
SETTING(u32, warpsDeep)
SETTING(u32, stages)
SETTING(u32, slotBytes)
SETTING(bool, transposed)
SETTING(Type, otherType)
SETTING(bool, paired)
SETTING(bool, centered)

SETTING(u32, queryHeads)
SETTING(u32, keyHeads)
SETTING(u32, keyDim)
SETTING(u32, valueDim)
SETTING(u32, ropeStart)
SETTING(u32, ropePairs)
SETTING(bool, adjacent)

template <int n>
struct alignas(4 * n) Words {
  u32 word[n];
};

struct Divisor {
  u64 value, multiplier, shift;
};

DEVICE u64 quotient(u64 n, const Divisor& d) { return multiplyHigh(2 * n, d.multiplier) >> u32(d.shift); }

struct Copy {
  u8* codes;
  void* scales;
  u8* zeroPoints;
  u32 *highs, *lows;
  float* chosen;
  Divisor blockRows, blockCols;
  u64 gridCols;
};

// What a product's finished sum is multiplied by, and what is then added.
struct alignas(8) Output {
  float scale, bias;
};

struct Product {
  u8* weights;
  Output* outputs;
  u8* x;
  void* y;
  const int* counts;
  Words<4>* partials;
  u32* arrivals;
  u64 firstRow, stepBytes;
  u32 m, n, tiles, steps, experts, rowBlocks, colBlocks, splits;
  float unit;
};

struct Operand {
  void* data;
  u32 stride;
};

struct RowStep {
  Operand dst, x, other;
  float *weight, *bias;
  const int* indices;
  u32 repeat, kind;
  u32 depth;  // the terms of a product's sums
};

// Where a token's keys and values go.
struct Token {
  u16* cache;
  u64 position;
};

struct Attention {
  u16* dst;
  const u16 *query, *key, *value;
  const Token* tokens;
  const float *angles, *sinks;
  Words<4>* partials;
  u32* arrivals;
  u32 window, splits, firstRow;
};

struct Params {
  void* dense;
  const u32* skip;
  float* global;
  const float* tensorPeak;
  const float* given;
  u64 rows, cols, rowBytes, count;
  Divisor perRow;
  u32 pieceLength, eagerGroups, carry, firstNaN;
  float epsilon, cap, max, inverseMax, constant, leastScale, greatestScale;
  u16 candidates, singleLevel;
  Copy copy[2];
  union {
    Product product;
    RowStep step;
    Attention attention;
    u32 lookahead;    // tiles
    u64 first;        // dequantize
    float steps[20];  // search
    struct {
      const double* leaves;
      double* sums;
      u64 leavesPerBlock;
      Divisor sumsPerBlock;
    } tree;  // means
    struct {
      float* history;
      u64 length, mostRecent;
    } delayed;
    struct {
      u64 rowStep, colStep;
    } gather;
    struct {
      void *other, *weight, *values;
      float* factors;
      long long lookahead;
      u32 lookers, stride, rowRuns;
      float epsilon, inverseCols;
    } fused;
    struct {
      void* indices;
      u64 wide, picks, bound;
    } route;
  };
};

DEVICE bool skipped(const Params& p) { return p.skip && *p.skip; }
