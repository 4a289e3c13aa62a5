// The hash of a block of weights. ncsn_fast/backends/hashing.py defines it.
#pragma once

#include "vector.h"

namespace ncsn {
namespace {

// Memory delivers several streams faster than one, so this many blocks are hashed side by side.
constexpr int kStreams = 4;

template <class Word>
NCSN_INLINE std::uint64_t term(const HashedBlock& block, Index i, const std::int32_t* multipliers) {
  Word word;
  __builtin_memcpy(&word, block.bytes + i * sizeof word, sizeof word);
  return std::int64_t(word) * multipliers[i];  // unsigned, so that sums may wrap round
}

template <class Word>
void hash_words(const HashedBlock* blocks, Index count, const std::int32_t* multipliers,
                std::uint64_t* hashes) {
  const Index apart = (count + kStreams - 1) / kStreams;
  for (Index first = 0; first < apart; ++first) {
    HashedBlock own[kStreams];
    Index common = blocks[first].words;
    for (int k = 0; k < kStreams; ++k) {
      own[k] = blocks[lesser(first + k * apart, count - 1)];
      common = lesser(common, own[k].words);
    }
    std::uint64_t sums[kStreams] = {};
    for (Index i = 0; i < common; ++i)
      for (int k = 0; k < kStreams; ++k) sums[k] += term<Word>(own[k], i, multipliers);
    for (int k = 0; k < kStreams; ++k) {
      for (Index i = common; i < own[k].words; ++i) sums[k] += term<Word>(own[k], i, multipliers);
      hashes[lesser(first + k * apart, count - 1)] = sums[k];
    }
  }
}

void hash_blocks(const HashedBlock* blocks, Index count, int word_bytes,
                 const std::int32_t* multipliers, std::uint64_t* hashes) {
  (word_bytes == 2 ? hash_words<std::int16_t> : hash_words<std::int32_t>)(blocks, count,
                                                                          multipliers, hashes);
}

}  // namespace
}  // namespace ncsn
