#include "core/layers/sample.h"

#include <algorithm>
#include <numeric>

#include "core/base/status.h"
#include "core/layers/common.h"
#include "core/ops/terms.h"

namespace reflexd {
namespace {

constexpr const char* kDistributionNames[] = {"gaussian", "squashed_gaussian",
                                              "categorical"};

}  // namespace

absl::StatusOr<LayerPtr> Sample::FromOptions(OptionReader& options) {
  const auto distribution = static_cast<Distribution>(options.Choice(
      "distribution",
      {kDistributionNames[0], kDistributionNames[1], kDistributionNames[2]}));
  std::vector<int64_t> choices =
      options.Integers("choices", std::vector<int64_t>());
  options.Require(choices.empty() || distribution == Distribution::kCategorical,
                  "choices", "left out, unless it is categorical");
  return std::make_shared<Sample>(distribution, std::move(choices));
}

Options Sample::options() const {
  Options options = {
      {"distribution",
       std::string(kDistributionNames[static_cast<int>(distribution_)])}};
  if (!choices_.empty())
    options["choices"] = std::vector<double>(choices_.begin(), choices_.end());
  return options;
}

absl::StatusOr<Signature> Sample::Resolve(Shapes inputs) const {
  const bool categorical = distribution_ == Distribution::kCategorical;
  RETURN_IF_ERROR(CheckInputCount(inputs, 1, categorical ? 1 : 2));
  ASSIGN_OR_RETURN(const int64_t features,
                   FeaturesOfOnlyInput(inputs.first(1)));
  Signature signature{.outputs = {inputs[0]}};
  if (!categorical) {
    if (inputs.size() == 1) {
      signature.parameters = {
          {.name = "log_stddev", .shape = {features}, .optional = true}};
    } else if (inputs[1] != inputs[0]) {
      return Invalid("the means have shape %s, but their log-stddevs %s",
                     ShapeText(inputs[0]), ShapeText(inputs[1]));
    }
    return signature;
  }
  RETURN_IF_ERROR(CheckIndexable(features));
  signature.outputs[0].pop_back();
  if (choices_.empty()) return signature;
  for (const int64_t count : choices_)
    RETURN_IF_ERROR(CheckSizeOption("choices", count));
  if (std::reduce(choices_.begin(), choices_.end()) != features)
    return Invalid("its choices must add up to its %d logits", features);
  signature.outputs[0].push_back(std::ssize(choices_));
  return signature;
}

Terms Sample::Emit(const ops::Operands& in) const {
  ops::Term x = in.inputs[0];
  if (distribution_ != Distribution::kCategorical) {
    if (in.explores) {
      const ops::Term log_stddev =
          in.inputs.size() == 1
              ? in.parameters[kLogStddev]
              : Clamp(in.inputs[1], kLeastLogStddev, kMostLogStddev);
      x = x + in.noise(ops::NoiseKind::kNormal, x.shape) *
                  ops::Apply(Function::kExp, {log_stddev});
    }
    const bool squashed = distribution_ == Distribution::kSquashedGaussian;
    return {squashed ? ops::Apply(Function::kTanh, {x}) : x};
  }
  if (in.explores) x = x + in.noise(ops::NoiseKind::kGumbel, x.shape);
  const int axis = x.rank() - 1;
  Terms indices;
  int64_t start = 0;
  for (const int64_t count : choices_.empty() ? Shape{x.width()} : choices_) {
    indices.push_back(ReduceAxis(ops::Reduce::Method::kArgMax,
                                 Slice(x, axis, start, count), axis));
    start += count;
  }
  return {Reshape(Concat(indices, axis), in.output_shape)};
}

}  // namespace reflexd
