// Scale, and Unscale, its inverse.

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "core/layers/family.h"

namespace reflexd {
namespace {

using ops::Term;

template <bool kInverse>
struct Scaling : Layer {
  static constexpr const char* kType = kInverse ? "unscale" : "scale";
  enum Method { kNone, kMinMax, kMeanStd, kStd, kLog, kImage };
  enum { kMinima, kMaxima, kMeans, kDeviations };
  std::vector<size_t> methods;  // One for all features, or one for each.
  double low;
  double high;

  explicit Scaling(OptionReader& options)
      : low(options.Number("low", -1)), high(options.Number("high", 1)) {
    options.Require(high > low, "high", "above 'low'");
    options.Require(low >= -1e30, "low", "within +-1e30");
    options.Require(high <= 1e30, "high", "within +-1e30");
    const std::string names =
        options.Text("method", kInverse ? "min_max" : "mean_std");
    for (const absl::string_view name : absl::StrSplit(names, ',')) {
      methods.push_back(options.Match(
          "method", absl::StripAsciiWhitespace(name),
          {"none", "min_max", "mean_std", "std", "log", "image"}));
    }
  }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    ASSIGN_OR_RETURN(const int64_t features, FeaturesOfOnlyInput(inputs));
    if (methods.size() != 1 && std::ssize(methods) != features) {
      return Invalid("'method' names %d methods for %d features",
                     methods.size(), features);
    }
    const auto buffer = [&](const char* name, float value) {
      return ParameterSpec{.name = name,
                           .shape = {features},
                           .trained = false,
                           .optional = true,
                           .constant = value};
    };
    return Signature{{inputs[0]},
                     {buffer("min", -1), buffer("max", 1), buffer("mean", 0),
                      buffer("std", 1)}};
  }

  absl::Status CheckParameters(
      absl::Span<const absl::Span<const float>> p) const override {
    for (size_t i = 0; i < p[kMinima].size(); ++i) {
      if (p[kMinima][i] > p[kMaxima][i] || p[kDeviations][i] < 0) {
        return Invalid("feature %d has 'min' above 'max', or a negative 'std'",
                       i);
      }
    }
    return absl::OkStatus();
  }

  // An interval of `span` from `origin` becomes one of `scaled_span` from
  // `scaled_origin`.
  struct Line {
    double origin = 0;
    double span = 1;
    double scaled_origin = 0;
    double scaled_span = 1;
  };

  Line LineOf(size_t method, const Terms& p, int64_t i) const {
    const auto at = [&](int which) { return double{p[which].values()[i]}; };
    switch (method) {
      case kMinMax:
        return {at(kMinima), at(kMaxima) - at(kMinima), low, high - low};
      case kMeanStd:
        return {at(kMeans), at(kDeviations)};
      case kStd:
        return {0, at(kDeviations)};
      case kImage:
        return {0, 255};
      default:
        return {};
    }
  }

  Terms Emit(const ops::Operands& in) const override {
    const Term& x = in.inputs[0];
    Tensor from = Tensor::Filled({x.width()}, 0);
    Tensor slope = from;
    Tensor to = from;
    Tensor logarithmic = from;
    for (int64_t i = 0; i < x.width(); ++i) {
      const size_t method = methods[methods.size() == 1 ? 0 : i];
      const Line line = LineOf(method, in.parameters, i);
      from.values[i] = static_cast<float>(line.origin);
      to.values[i] = static_cast<float>(line.scaled_origin);
      // A feature that was constant in training is not amplified.
      slope.values[i] = static_cast<float>(
          kInverse ? line.span / line.scaled_span
                   : line.scaled_span / (line.span < 1e-6 ? 1 : line.span));
      logarithmic.values[i] = method == kLog ? 1 : 0;
    }
    if (kInverse) std::swap(from, to);
    ops::Emitter& e = in.emitter;
    const Term y =
        ops::Apply(Function::kStandardize, {x, e.Constant(std::move(from)),
                                            e.Constant(std::move(slope))}) +
        e.Constant(std::move(to));
    if (std::ranges::count(methods, kLog) == 0) return {y};
    // The other features pass a 1, so that their gradient stays finite.
    const Term which = e.Constant(std::move(logarithmic));
    const Term curved = ops::Apply(kInverse ? Function::kExp : Function::kLog,
                                   {Select(which, x, Scalar(x, 1))});
    return {Select(which, curved, y)};
  }
};

}  // namespace

std::vector<LayerEntry> ScaleLayers() {
  return Entries<Scaling<false>, Scaling<true>>();
}

}  // namespace reflexd
