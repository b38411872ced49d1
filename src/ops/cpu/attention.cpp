#include "ops/cpu/attention.h"

#include <cmath>
#include <limits>

#include "ops/cpu/panels.h"
#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/attention.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "ops/cpu/tiles-inl.h"
// clang-format on

// Queries are processed in blocks, one query per SIMD lane. So scores are laid out [key, query],
// and the softmax needs no reduction across lanes.
HWY_BEFORE_NAMESPACE();
namespace farspan::kernel::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockQueries = 32;
static_assert(kBlockQueries % (2 * kLanes) == 0);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using PerQuery = std::array<float, kBlockQueries>;

// Holds a head's keys, and steps through its queries one block at a time. Lanes past the last query
// hold zeros. Operands are words of `kPerWord` values; see Note [Words].
template <typename Value, int64_t kPerWord>
class QueryBlock {
 public:
  // Few enough keys that the operands stay in the L1 cache.
  static constexpr int64_t kTileKeys = kPerWord == 1 ? 48 : 64;

  QueryBlock(HeadShape shape, const Head<Value>& head)
      : shape_(shape),
        head_(head),
        keys_(packed<Inner::kColumns>(head.keys)),
        queries_(zeros(shape.head_dim, kBlockQueries)),
        rows_(zeros(kBlockQueries, shape.head_dim)) {}

  Matrix<float> zeros(int64_t rows, int64_t columns) { return scratch_.zeros(rows, columns); }

  // The words of a tensor that has a row for each token.
  template <Inner kInner>
  Matrix<float> packed(Matrix<Value> tensor) {
    constexpr int64_t kRowStep = kInner == Inner::kRows ? kPerWord : 1;
    const Matrix<float> words = zeros(hwy::DivCeil(shape_.tokens, kRowStep),
                                      hwy::DivCeil(shape_.head_dim, kPerWord / kRowStep));
    pack<kPerWord, kInner, false>(tensor, shape_.tokens, shape_.head_dim, words);
    return words;
  }

  // The words of a [key, query] tile. They are in `room`, unless the tile itself will do.
  template <Inner kInner>
  static Matrix<float> packed(Matrix<float> tile, int64_t keys, Matrix<float> room) {
    if constexpr (kPerWord == 1) return tile;
    pack<kPerWord, kInner, false>(tile, keys, kBlockQueries, room);
    return room;
  }

  // Packs the block's rows of `tensor` as [head_dim, query].
  void pack_columns(Matrix<Value> tensor, Matrix<float> words) const {
    if (count < kBlockQueries) std::fill_n(words.first, shape_.head_dim * words.stride, 0);
    pack<kPerWord, Inner::kColumns, true>(tensor.from(first), count, shape_.head_dim, words);
  }

  // Writes [head_dim, query] to the block's rows of `tensor`.
  void store_columns(Matrix<float> columns, Matrix<Value> tensor) const {
    pack<1, Inner::kColumns, true>(columns, shape_.head_dim, kBlockQueries, rows_);
    store_rows(rows_, count, shape_.head_dim, tensor.from(first));
  }

  bool advance() {
    first += count;
    count = std::min(kBlockQueries, shape_.tokens - first);
    if (count > 0) pack_columns(head_.queries, queries_);
    return count > 0;
  }

  // A range of keys that starts a word, and holds all that any query of the block can see.
  int64_t first_key() const {
    if (shape_.window == 0) return 0;
    return std::max<int64_t>(0, first - shape_.window + 1) / kPerWord * kPerWord;
  }
  int64_t end_key() const { return first + count; }

  // The scores are not yet multiplied by scale().
  void score(int64_t key, int64_t key_count, Matrix<float> scores) const {
    matmul<kPerWord>({key_count, shape_.head_dim, kBlockQueries, false}, row_major(keys_.from(key)),
                     queries_, scores);
    for (int64_t i = 0; i < key_count; ++i) {
      const int64_t diagonal = key + i - first;  // the lane of this key's token
      if (diagonal > 0) std::fill_n(scores[i], diagonal, -kInfinity);
      if (shape_.window > 0 && diagonal + shape_.window < kBlockQueries)
        std::fill(scores[i] + diagonal + shape_.window, scores[i] + kBlockQueries, -kInfinity);
    }
  }
  float scale() const { return 1 / std::sqrt(static_cast<float>(shape_.head_dim)); }

  int64_t first = 0;
  int64_t count = 0;

 private:
  Scratch scratch_;
  HeadShape shape_;
  Head<Value> head_;
  Matrix<float> keys_;
  Matrix<float> queries_;  // [head_dim, query]
  Matrix<float> rows_;
};

PerQuery largest_scores(Matrix<float> scores, int64_t keys) {
  PerQuery maxima{};
  for (int64_t lane = 0; lane < kBlockQueries; lane += 2 * kLanes) {
    Vector low = load(kTag, scores[0] + lane);
    Vector high = load(kTag, scores[0] + lane + kLanes);
    for (int64_t key = 1; key < keys; ++key) {
      low = hn::Max(low, load(kTag, scores[key] + lane));
      high = hn::Max(high, load(kTag, scores[key] + lane + kLanes));
    }
    store(low, &maxima[lane]);
    store(high, &maxima[lane + kLanes]);
  }
  return maxima;
}

// Replaces each score by exp(scale * (score - maximum)), and adds that to `sums`.
void exponentiate(Matrix<float> scores, int64_t keys, const PerQuery& maxima, float scale,
                  PerQuery& sums) {
  for (int64_t lane = 0; lane < kBlockQueries; lane += kLanes) {
    const Vector maximum = load(kTag, &maxima[lane]);
    Vector sum = hn::Zero(kTag);
    for (int64_t key = 0; key < keys; ++key) {
      const Vector weight =
          fast_exp((load(kTag, scores[key] + lane) - maximum) * hn::Set(kTag, scale));
      store(weight, scores[key] + lane);
      sum = sum + weight;
    }
    store(load(kTag, &sums[lane]) + sum, &sums[lane]);
  }
}

// `logsumexp` is stored over scale(), in the unit of the scores.
template <typename Value, int64_t kPerWord>
// NOLINTNEXTLINE(readability-non-const-parameter): it is written at a dependent index
void attend(HeadShape shape, const Head<Value>& head, float* logsumexp) {
  using Block = QueryBlock<Value, kPerWord>;
  Block block(shape, head);
  const Matrix<float> values = block.template packed<Inner::kRows>(head.values);
  const Matrix<float> scores = block.zeros(shape.tokens, kBlockQueries);
  const Matrix<float> room = block.zeros(Block::kTileKeys, kBlockQueries);
  const Matrix<float> output = block.zeros(shape.head_dim, kBlockQueries);
  while (block.advance()) {
    const int64_t visible_keys = block.end_key() - block.first_key();
    block.score(block.first_key(), visible_keys, scores);
    const PerQuery maxima = largest_scores(scores, visible_keys);
    PerQuery sums{};
    for (int64_t done = 0; done < visible_keys; done += Block::kTileKeys) {
      const int64_t count = std::min(Block::kTileKeys, visible_keys - done);
      exponentiate(scores.from(done), count, maxima, block.scale(), sums);
      matmul<kPerWord>({shape.head_dim, count, kBlockQueries, done > 0},
                       transposed(values.from((block.first_key() + done) / kPerWord)),
                       Block::template packed<Inner::kRows>(scores.from(done), count, room),
                       output);
    }
    for (int64_t lane = 0; lane < kBlockQueries; lane += kLanes) {
      const Vector inverse = hn::Set(kTag, 1) / load(kTag, &sums[lane]);
      for (int64_t i = 0; i < shape.head_dim; ++i)
        store(load(kTag, output[i] + lane) * inverse, output[i] + lane);
    }
    block.store_columns(output, head.out);
    for (int64_t lane = 0; lane < block.count; ++lane)
      logsumexp[block.first + lane] = maxima[lane] + std::log(sums[lane]) / block.scale();
  }
}

// What backward needs of each query. Lanes past the last query get no probability.
struct QueryFacts {
  PerQuery logsumexp;
  PerQuery deltas;  // dot(grad_out, out)
};

template <typename Value>
QueryFacts facts_of(int64_t queries, int64_t head_dim, const float* logsumexp, Matrix<Value> out,
                    Matrix<Value> grad_out) {
  QueryFacts facts{};
  facts.logsumexp.fill(kInfinity);
  for (int64_t query = 0; query < queries; ++query) {
    facts.logsumexp[query] = logsumexp[query];
    facts.deltas[query] = sum_of(head_dim, [&](auto tag, int64_t i) HWY_ATTR {
      return load(tag, grad_out[query] + i) * load(tag, out[query] + i);
    });
  }
  return facts;
}

// In place: scores become probabilities, and the probabilities' gradients become the scores'.
void softmax_backward(int64_t keys, const QueryFacts& facts, float scale, Matrix<float> scores,
                      Matrix<float> gradients) {
  const Vector scales = hn::Set(kTag, scale);
  for (int64_t lane = 0; lane < kBlockQueries; lane += kLanes) {
    const Vector logsumexp = load(kTag, &facts.logsumexp[lane]);
    const Vector delta = load(kTag, &facts.deltas[lane]);
    for (int64_t key = 0; key < keys; ++key) {
      const Vector prob = fast_exp((load(kTag, scores[key] + lane) - logsumexp) * scales);
      store(prob, scores[key] + lane);
      store(prob * scales * (load(kTag, gradients[key] + lane) - delta), gradients[key] + lane);
    }
  }
}

template <typename Value, int64_t kPerWord>
void attend_backward(HeadShape shape, const Head<Value>& head, const float* logsumexp,
                     const Head<Value>& gradients) {
  using Block = QueryBlock<Value, kPerWord>;
  const int64_t head_dim = shape.head_dim;
  Block block(shape, head);
  const Matrix<float> values = block.template packed<Inner::kColumns>(head.values);
  const Matrix<float> keys = block.template packed<Inner::kRows>(head.keys);
  const Matrix<float> grad_keys = block.zeros(shape.tokens, head_dim);
  const Matrix<float> grad_values = block.zeros(shape.tokens, head_dim);
  const Matrix<float> grad_queries = block.zeros(head_dim, kBlockQueries);
  const Matrix<float> queries = block.zeros(kBlockQueries, head_dim);
  const Matrix<float> grad_out = block.zeros(kBlockQueries, head_dim);
  const Matrix<float> grad_out_columns = block.zeros(head_dim, kBlockQueries);
  const Matrix<float> probs = block.zeros(Block::kTileKeys, kBlockQueries);
  const Matrix<float> grad_scores = block.zeros(Block::kTileKeys, kBlockQueries);
  const Matrix<float> room = block.zeros(Block::kTileKeys, kBlockQueries);
  while (block.advance()) {
    const Matrix<Value> own_grad_out = gradients.out.from(block.first);
    pack<kPerWord, Inner::kRows, false>(head.queries.from(block.first), block.count, head_dim,
                                        queries);
    pack<kPerWord, Inner::kRows, false>(own_grad_out, block.count, head_dim, grad_out);
    block.pack_columns(gradients.out, grad_out_columns);
    const QueryFacts facts = facts_of(block.count, head_dim, logsumexp + block.first,
                                      head.out.from(block.first), own_grad_out);
    for (int64_t key = block.first_key(); key < block.end_key(); key += Block::kTileKeys) {
      const int64_t count = std::min(Block::kTileKeys, block.end_key() - key);
      block.score(key, count, probs);
      matmul<kPerWord>({count, head_dim, kBlockQueries, false}, row_major(values.from(key)),
                       grad_out_columns, grad_scores);
      softmax_backward(count, facts, block.scale(), probs, grad_scores);
      const auto add_over_queries = [&](Matrix<float> tile, Matrix<float> rows, Matrix<float> sum) {
        matmul<kPerWord>({count, block.count, rows.stride, true},
                         row_major(Block::template packed<Inner::kColumns>(tile, count, room)),
                         rows, sum.from(key));
      };
      add_over_queries(probs, grad_out, grad_values);
      add_over_queries(grad_scores, queries, grad_keys);
      matmul<kPerWord>({head_dim, count, kBlockQueries, key > block.first_key()},
                       transposed(keys.from(key / kPerWord)),
                       Block::template packed<Inner::kRows>(grad_scores, count, room),
                       grad_queries);
    }
    block.store_columns(grad_queries, gradients.queries);
  }
  store_rows(grad_keys, shape.tokens, head_dim, gradients.keys);
  store_rows(grad_values, shape.tokens, head_dim, gradients.values);
}

template <typename Value, int64_t kPerWord>
constexpr AttentionKernels<Value> kKernels{attend<Value, kPerWord>,
                                           attend_backward<Value, kPerWord>};

std::tuple<AttentionKernels<float>, AttentionKernels<Bf16>> kernels() {
#if HWY_TARGET == HWY_AVX3
  if (has_bf16_instructions()) return {kKernels<float, 1>, kKernels<Bf16, 2>};
#endif
  return {kKernels<float, 1>, kKernels<Bf16, 1>};
}

}  // namespace
}  // namespace farspan::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace farspan::kernel {

HWY_EXPORT(kernels);

std::tuple<AttentionKernels<float>, AttentionKernels<Bf16>> all_attention_kernels() {
  return HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace farspan::kernel
#endif
