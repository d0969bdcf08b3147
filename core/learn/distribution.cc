#include "core/learn/distribution.h"

#include <algorithm>
#include <cmath>

#include "core/layers/sample.h"
#include "core/ops/keyed_noise.h"

namespace reflexd::learn {
namespace {

// Of a standard normal distribution: ln(2 pi e) / 2.
constexpr float kNormalEntropy = 1.41893853F;

}  // namespace

Distribution::Distribution(const Graph& graph, const Node& sample)
    : size_(graph.size(sample.inputs[0])),
      stream_(ops::NoiseStream(sample.name)) {
  const auto& layer = static_cast<const Sample&>(*sample.layer);
  if (layer.distribution() != Sample::Distribution::kCategorical) {
    precisions_.resize(size_);
    return;
  }
  const int64_t width = graph.shape(sample.inputs[0]).back();
  const Shape line = layer.choices().empty() ? Shape{width} : layer.choices();
  for (int64_t first = 0; first < size_; first += width)
    groups_.insert(groups_.end(), line.begin(), line.end());
  probabilities_.resize(size_);
  log_probabilities_.resize(size_);
}

void Distribution::DrawNoise(uint64_t step_key, absl::Span<float> noise) const {
  ops::DrawNoise(
      is_categorical() ? ops::NoiseKind::kGumbel : ops::NoiseKind::kNormal,
      step_key, stream_, noise);
}

void Distribution::Set(const float* centers,
                       absl::Span<const float> log_stddevs) {
  centers_ = centers;
  if (!is_categorical()) {
    // Most policies have the same stddevs in every row.
    if (std::ranges::equal(log_stddevs, log_stddevs_)) return;
    log_stddevs_.assign(log_stddevs.begin(), log_stddevs.end());
    entropy_ = 0;
    for (int64_t i = 0; i < size_; ++i) {
      const float log_stddev = log_stddevs[i % log_stddevs.size()];
      precisions_[i] = std::exp(-log_stddev);
      entropy_ += kNormalEntropy + log_stddev;
    }
    return;
  }
  entropy_ = 0;
  int64_t first = 0;
  for (const int64_t count : groups_) {
    const int64_t end = first + count;
    const float largest = *std::max_element(centers + first, centers + end);
    float sum = 0;
    for (int64_t i = first; i < end; ++i)
      sum += probabilities_[i] = std::exp(centers[i] - largest);
    const float log_sum = std::log(sum);
    for (int64_t i = first; i < end; ++i) {
      probabilities_[i] /= sum;
      // A choice that is ruled out may have a logit of minus infinity.
      log_probabilities_[i] = std::max(centers[i] - largest - log_sum, -1e30F);
      entropy_ -= probabilities_[i] * log_probabilities_[i];
    }
    first = end;
  }
}

void Distribution::Choose(absl::Span<float> noise) const {
  for (int64_t i = 0; i < size_; ++i) {
    noise[i] =
        centers_[i] + (is_categorical() ? noise[i] : noise[i] / precisions_[i]);
  }
  float* first = noise.data();
  for (const int64_t count : groups_) {
    float* const chosen = std::max_element(first, first + count);
    first = std::fill_n(first, count, 0.0F);
    *chosen = 1;
  }
}

float Distribution::LogProbability(absl::Span<const float> choice) const {
  float sum = 0;
  if (is_categorical()) {
    for (int64_t i = 0; i < size_; ++i)
      sum += choice[i] * log_probabilities_[i];
    return sum;
  }
  for (int64_t i = 0; i < size_; ++i) {
    const float deviations = (choice[i] - centers_[i]) * precisions_[i];
    sum += 1 - deviations * deviations;
  }
  return sum / 2 - entropy_;
}

void Distribution::AddGradient(absl::Span<const float> choice,
                               float of_log_probability, float of_entropy,
                               float* centers, float* log_stddevs) const {
  if (!is_categorical()) {
    size_t place = 0;
    for (int64_t i = 0; i < size_; ++i) {
      const float deviations = (choice[i] - centers_[i]) * precisions_[i];
      centers[i] += of_log_probability * deviations * precisions_[i];
      log_stddevs[place] +=
          of_log_probability * (deviations * deviations - 1) + of_entropy;
      if (++place == log_stddevs_.size()) place = 0;
    }
    return;
  }
  int64_t first = 0;
  for (const int64_t count : groups_) {
    float entropy = 0;
    for (int64_t i = first; i < first + count; ++i)
      entropy -= probabilities_[i] * log_probabilities_[i];
    for (int64_t i = first; i < first + count; ++i) {
      centers[i] +=
          of_log_probability * (choice[i] - probabilities_[i]) -
          of_entropy * probabilities_[i] * (log_probabilities_[i] + entropy);
    }
    first += count;
  }
}

}  // namespace reflexd::learn
