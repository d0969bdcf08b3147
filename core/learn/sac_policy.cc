#include "core/learn/sac_policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/activation.h"
#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/layers/noise.h"
#include "core/layers/registry.h"
#include "core/layers/sample.h"
#include "core/layers/sample_and_squash.h"
#include "core/learn/graph_queries.h"
#include "core/learn/head.h"
#include "core/learn/mlp.h"
#include "core/learn/running_normalizer.h"
#include "core/learn/sac_parts.h"
#include "core/learn/untrained.h"

namespace reflexd::learn::sac {
namespace {

// The first stddevs, as shares of the policy's reach.
constexpr double kUntrainedNoise = 1;
constexpr double kTrainedNoise = 0.1;
constexpr double kResidualNoise = 0.2;
// A residual sees the frozen policy's memory, unless that is larger.
constexpr int64_t kMostMemoryFeatures = 1024;

// The given bounds where they are tighter than `own`.
Bounds Tightened(Bounds own, const std::optional<Bounds>& given) {
  for (size_t i = 0; given && i < own.low.size(); ++i) {
    own.low[i] = std::clamp(own.low[i], given->low[i], given->high[i]);
    own.high[i] = std::clamp(own.high[i], given->low[i], given->high[i]);
  }
  return own;
}

// Builds on a draft of the policy in which nothing samples.
class Preparation {
 public:
  Preparation(const Graph& policy, const Settings& settings, Head head,
              std::vector<std::string>& notices)
      : policy_(policy),
        settings_(settings),
        notices_(notices),
        port_(policy.outputs()[settings.action_port]),
        size_(policy.size(port_.value)),
        given_(GivenBounds(settings, size_)),
        head_(std::move(head)),
        draft_(GraphDraft::Of(policy)) {
    ForgetTrainersNoise(draft_);
    for (const Node& node : policy.nodes()) StopSampling(node);
  }

  absl::StatusOr<Graph> WithResidual() && {
    const std::string base = Flat(port_.value);
    std::vector<std::string> parts;
    for (const Port& input : policy_.inputs())
      parts.push_back(Flat(input.value));
    parts.push_back(base);
    int64_t features = ObservationSize(policy_) + size_;
    if (policy_.StateSize() <= kMostMemoryFeatures) {
      for (const State& state : policy_.states())
        parts.push_back(Flat(state.next));
      features += policy_.StateSize();
    } else {
      notices_.push_back(absl::StrFormat(
          "The residual does not see the policy's memory, which has more than "
          "%d values.",
          kMostMemoryFeatures));
    }
    const int64_t width = std::min<int64_t>(WidthFor(policy_, features), 256);
    const std::string hidden =
        AddMlp(draft_, "sac/residual",
               Normalized(Add("features", "concat", {}, parts), features),
               {.inputs = features,
                .hidden = {width, width},
                .activation = "relu",
                .seed = settings_.seed});
    std::vector<float> reach = settings_.residual;
    reach.resize(size_, settings_.residual[0]);
    const std::string sample = AddSample(
        /*squashed=*/true, ConstantDense("mean", hidden, width, Zeros()),
        ConstantDense("log_stddev", hidden, width,
                      LogStddevs(kResidualNoise, reach, reach)));
    notices_.push_back(absl::StrFormat(
        "The policy is frozen. A residual of two layers of %d corrects it.",
        width));
    return Finish(
        Add("corrected", "add", {}, {base, Combine("multiply", sample, reach)}),
        given_.value_or(head_.Range()));
  }

  absl::StatusOr<Graph> WithGaussian() && {
    const bool rebuilt = settings_.untrained && given_;
    const Bounds bounds = rebuilt ? *given_ : Tightened(head_.Range(), given_);
    RETURN_IF_ERROR(CheckBounds(bounds));
    std::vector<float> reach(size_);
    for (int64_t i = 0; i < size_; ++i) {
      reach[i] = (bounds.high[i] - bounds.low[i]) / 2;
      if (!settings_.untrained) continue;
      head_.scale[i] = reach[i];
      head_.offset[i] = bounds.low[i] + reach[i];
    }
    // Squashing would change what an unsquashed policy has learned.
    const bool squashed = settings_.untrained || head_.IsSquashed();
    auto [mean, log_stddev] = OwnGaussian();
    if (log_stddev.empty() || settings_.noise) {
      const std::vector<float> first =
          LogStddevs(settings_.untrained ? kUntrainedNoise : kTrainedNoise,
                     reach, head_.scale);
      log_stddev = NewLogStddevs(first, squashed);
    }
    const std::string sample = AddSample(squashed, mean, log_stddev);
    if (settings_.untrained)
      AddInputNormalizers(policy_, settings_.frozen, draft_);
    return Finish(
        Combine("add", Combine("multiply", sample, head_.scale), head_.offset),
        bounds);
  }

 private:
  std::vector<float> Zeros() const { return std::vector<float>(size_); }

  std::string Add(const std::string& name, absl::string_view type,
                  const Options& options, std::vector<std::string> inputs,
                  std::map<std::string, Tensor> parameters = {}) {
    return AddLayer(draft_, "sac/" + name, type, options, std::move(inputs),
                    std::move(parameters));
  }

  std::string Flat(ValueId value) {
    const std::string& name = NameOf(policy_, value);
    return policy_.shape(value).size() == 1 ? name
                                            : Add("flat", "flat", {}, {name});
  }

  std::string Constant(const std::string& name, std::vector<float> values,
                       bool trained) {
    Options options = ShapeOptions({size_});
    options["trained"] = trained;
    return Add(name, "constant", options, {},
               {{"value", {{size_}, std::move(values)}}});
  }

  std::string Combine(const std::string& operation, const std::string& x,
                      const std::vector<float>& constants) {
    if (std::ranges::count(constants, operation == "add" ? 0 : 1) == size_)
      return x;
    return Add(operation, "arithmetic", {{"operation", operation}},
               {x, Constant(operation + "_by", constants, false)});
  }

  // A dense layer whose result starts as `values`, whatever its input.
  std::string ConstantDense(const std::string& name, const std::string& input,
                            int64_t width, std::vector<float> values) {
    return Add(name, Combination::kType, {{"out", static_cast<double>(size_)}},
               {input},
               {{"weights", Tensor::Filled({size_, width}, 0)},
                {"bias", {{size_}, std::move(values)}}});
  }

  std::string Clipped(const std::string& name, const std::string& x,
                      const Bounds& bounds) {
    const Shape shape = {std::ssize(bounds.low)};
    return Add(
        name, Bound::kType, {}, {x},
        {{"lower", {shape, bounds.low}}, {"upper", {shape, bounds.high}}});
  }

  std::string Normalized(const std::string& x, int64_t features) {
    const std::string standard =
        Add("normalizer", Standardize::kType, {}, {x},
            {{"mean", Tensor::Filled({features}, 0)},
             {"precision", Tensor::Filled({features}, 1)}});
    return Clipped("normalizer_clip", standard,
                   {std::vector(features, -RunningNormalizer::kClip),
                    std::vector(features, RunningNormalizer::kClip)});
  }

  // Makes the layer give its plain result to exploring steps too.
  void StopSampling(const Node& node) {
    const absl::string_view type = node.layer->type();
    std::string input;
    bool squashes = true;
    if (type == Sample::kType) {
      input = NameOf(policy_, node.inputs[0]);
      squashes = DistributionOf(node) != Sample::Distribution::kGaussian;
    } else if (type == SampleAndSquash::kType) {
      input = Half(node, 0);
    } else {
      if (type == Noise::kType &&
          !static_cast<const Noise&>(*node.layer).always())
        ReplaceByMedian(policy_, node, draft_);
      return;
    }
    const std::string function = squashes ? "tanh" : "identity";
    *draft_.Find(node.name) = {
        node.name,
        MakeLayer(Activation::kType, {{"function", function}}).value(),
        {input}};
  }

  // The means or the log-stddevs that a sample_and_squash layer takes.
  std::string Half(const Node& node, int64_t which) {
    const int64_t count = policy_.shape(node.outputs[0]).back();
    return Add("half", "slice", SliceOptions(which * count, count),
               {NameOf(policy_, node.inputs[0])});
  }

  // The means, and the log-stddevs if the policy has some.
  std::pair<std::string, std::string> OwnGaussian() {
    if (head_.kind == Head::Kind::kSampleAndSquash) {
      const auto flat_half = [&](int64_t which) {
        return Add("flat", "flat", {}, {Half(*head_.layer, which)});
      };
      return {flat_half(0), flat_half(1)};
    }
    std::string mean = Flat(head_.input);
    if (head_.kind != Head::Kind::kSample) return {mean, ""};
    if (head_.layer->inputs.size() > 1)
      return {mean, Flat(head_.layer->inputs[1])};
    const absl::Span<const float> own =
        head_.layer->parameter(Sample::kLogStddev);
    std::vector<float> values(size_);
    for (int64_t i = 0; i < size_; ++i) values[i] = own[i % own.size()];
    return {mean, NewLogStddevs(values, head_.IsSquashed())};
  }

  // `scale` takes the Sample layer's result to the action's units.
  std::vector<float> LogStddevs(double share, const std::vector<float>& reach,
                                const std::vector<float>& scale) const {
    std::vector<float> logs(size_);
    for (int64_t i = 0; i < size_; ++i) {
      if (scale[i] == 0) continue;
      logs[i] = static_cast<float>(std::log(
          settings_.noise.value_or(share * reach[i]) / std::abs(scale[i])));
    }
    return logs;
  }

  // Without squashing they are the same in all states. Otherwise they would
  // grow wherever the action is clipped anyway, and earn entropy for nothing.
  std::string NewLogStddevs(std::vector<float> values, bool squashed) {
    for (float& value : values) {
      value = std::clamp(value, Sample::kLeastLogStddev + 1,
                         Sample::kMostLogStddev - 0.5F);
    }
    const Node* last = ProducerOf(policy_, head_.input);
    if (!squashed || last == nullptr ||
        last->layer->type() != Combination::kType ||
        policy_.shape(last->inputs[0]).size() != 1)
      return Constant("log_stddev", std::move(values), true);
    return ConstantDense("log_stddev", NameOf(policy_, last->inputs[0]),
                         policy_.size(last->inputs[0]), std::move(values));
  }

  std::string AddSample(bool squashed, const std::string& mean,
                        const std::string& log_stddev) {
    const std::string distribution =
        squashed ? "squashed_gaussian" : "gaussian";
    return Add("sample", Sample::kType, {{"distribution", distribution}},
               {mean, log_stddev});
  }

  absl::Status CheckBounds(const Bounds& bounds) {
    if (!bounds.IsFinite()) {
      return Invalid(
          "SAC needs the bounds of the action %s, and the model has none; give "
          "--action-min and --action-max",
          Quote(port_.name));
    }
    for (int64_t i = 0; i < size_; ++i) {
      if (bounds.high[i] - bounds.low[i] > 1e-12F) continue;
      return Invalid(
          "the model and the bounds leave element %d of the action %s only the "
          "value %g; check --action-min and --action-max, or use --residual",
          i, Quote(port_.name), bounds.low[i]);
    }
    if (given_ && (bounds.low != given_->low || bounds.high != given_->high)) {
      notices_.emplace_back(
          "The model limits its action more tightly than the given bounds do, "
          "and goes on doing so.");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Graph> Finish(const std::string& action,
                               const Bounds& bounds) {
    std::string& value = draft_.outputs[settings_.action_port].value;
    value = Clipped("bounds", action, bounds);
    if (const Shape& shape = policy_.shape(port_.value); shape.size() != 1)
      value = Add("action", "reshape", ShapeOptions(shape), {value});
    return draft_.Build();
  }

  const Graph& policy_;
  const Settings& settings_;
  std::vector<std::string>& notices_;
  const Port& port_;
  const int64_t size_;
  const std::optional<Bounds> given_;
  Head head_;
  GraphDraft draft_;
};

absl::Status CheckLearnable(const Graph& policy, const Settings& settings,
                            const Head& head) {
  const Port& port = policy.outputs()[settings.action_port];
  const bool chooses =
      head.kind == Head::Kind::kSoftmax || head.kind == Head::Kind::kArgmax ||
      (head.sample != nullptr &&
       DistributionOf(*head.sample) == Sample::Distribution::kCategorical);
  if (settings.discrete || chooses || port.type != ElementType::kFloat32) {
    return Invalid(
        "SAC learns continuous actions, and %s is discrete; use --algorithm "
        "ppo",
        Quote(port.name));
  }
  for (const std::string& name : settings.frozen) {
    if (std::ranges::count(policy.nodes(), name, &Node::name) == 0)
      return Invalid("there is no layer %s to freeze", Quote(name));
  }
  if (!settings.residual.empty()) {
    if (std::ranges::max(settings.residual) > 1e-12F) return absl::OkStatus();
    return Invalid("--residual must be above 0 for some element of the action");
  }
  if (!policy.states().empty()) {
    return Invalid(
        "SAC cannot change a policy that has a memory; learn a correction to "
        "it with --residual, or use --algorithm ppo");
  }
  for (const Node& node : policy.nodes()) {
    if (!settings.frozen.contains(node.name) && IsTrained(node))
      return absl::OkStatus();
  }
  return Invalid(
      "nothing is left to learn: the model has no weights that are not frozen; "
      "freeze fewer layers, or learn a correction with --residual");
}

}  // namespace

absl::StatusOr<Graph> PreparePolicy(const Graph& policy,
                                    const Settings& settings,
                                    std::vector<std::string>& notices) {
  ASSIGN_OR_RETURN(Head head, FindHead(policy, settings.action_port));
  RETURN_IF_ERROR(CheckLearnable(policy, settings, head));
  Preparation preparation(policy, settings, std::move(head), notices);
  return settings.residual.empty() ? std::move(preparation).WithGaussian()
                                   : std::move(preparation).WithResidual();
}

}  // namespace reflexd::learn::sac
