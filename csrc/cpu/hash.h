// The hash of a block of weights. ncsn_fast/backends/hashing.py defines it.
#pragma once

#include "vector.h"

namespace ncsn {
namespace {

template <class Word>
std::uint64_t hash_words(const HashedBlock& block, const std::int32_t* multipliers) {
  std::uint64_t sum = 0;  // unsigned, so that it may wrap round
  for (Index i = 0; i < block.words; ++i) {
    Word word;
    __builtin_memcpy(&word, block.bytes + i * sizeof word, sizeof word);
    sum += std::int64_t(word) * multipliers[i];
  }
  return sum;
}

std::uint64_t hash_block(const HashedBlock& block, int word_bytes,
                         const std::int32_t* multipliers) {
  return word_bytes == 2 ? hash_words<std::int16_t>(block, multipliers)
                         : hash_words<std::int32_t>(block, multipliers);
}

}  // namespace
}  // namespace ncsn
