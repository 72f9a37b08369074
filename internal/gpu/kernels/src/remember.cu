// Puts keys and values in their caches. A group takes one key head of one token.
#include "cache.cuh"

KERNEL(remember) {
  const Attention& a = p.attention;
  u32 row = groupIndex() / keyHeads(), keyLength = 16 * keySteps();
  if (yields()) letSuccessorStart();
  Token token = a.tokens[row];  // which no kernel writes
  awaitPredecessor();
  u16* entry = entryAt(token, token.position, groupIndex() % keyHeads());
  const u16 *key = a.key + u64(groupIndex()) * keyDim(), *value = a.value + u64(groupIndex()) * valueDim();
  ROLLED for (u32 i = threadIndex(); i < entryLength(); i += threads()) {
    if (i < keyLength) {
      storeFloat(BF16, entry, i, turnAt(a, row, i).of(key));
    } else {
      entry[i] = i - keyLength < valueDim() ? value[i - keyLength] : 0;
    }
  }
}
