#include "client/cli/analysis_view.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "client/cli/output.h"
#include "core/base/text.h"
#include "core/graph/tensor.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

// One of a summary's figures, which are of its finite values.
std::string FigureText(const api::ValueSummary& summary, double figure) {
  if (summary.count() == 0) return "";
  return summary.count() == summary.nan_count() + summary.infinite_count()
             ? "-"
             : absl::StrFormat("%.4g", figure);
}

std::string NonFiniteText(const api::ValueSummary& summary) {
  std::string text;
  if (summary.nan_count() > 0) text = absl::StrCat(summary.nan_count(), " NaN");
  if (summary.infinite_count() == 0) return text;
  return absl::StrCat(text, text.empty() ? "" : ", ", summary.infinite_count(),
                      " inf");
}

std::string NormText(const api::ValueSummary& summary) {
  const std::string bad = NonFiniteText(summary);
  return bad.empty() ? FigureText(summary, summary.norm()) : bad;
}

std::vector<std::string> TensorRow(std::string name, std::string type,
                                   const api::TensorAnalysis& tensor,
                                   std::string change = "") {
  const api::ValueSummary& s = tensor.summary();
  const api::ValueSummary& d = tensor.difference();
  const std::string bad = NonFiniteText(s);
  return {std::move(name),
          std::move(type),
          ShapeText(tensor.shape()),
          FigureText(s, s.min()),
          FigureText(s, s.max()),
          FigureText(s, s.mean()),
          FigureText(s, s.stddev()),
          s.count() == 0
              ? ""
              : absl::StrFormat("%.0f%%", 100.0 * s.zero_count() / s.count()),
          s.count() > 0 && bad.empty() ? "0" : bad,
          NormText(tensor.gradient()),
          FigureText(d, std::max(d.max(), 0 - d.min())),
          NormText(d),
          std::move(change)};
}

void DropEmptyColumns(Table& table) {
  for (size_t column = table[0].size(); column-- > 0;) {
    if (std::any_of(table.begin() + 1, table.end(),
                    [&](const auto& row) { return !row[column].empty(); })) {
      continue;
    }
    for (auto& row : table) row.erase(row.begin() + column);
  }
}

}  // namespace

void PrintAnalysis(const api::AnalyzeModelResponse& analysis) {
  Table facts = {
      {"Version", absl::StrFormat("%d (revision %d)", analysis.version(),
                                  analysis.revision())}};
  if (analysis.baseline_version() != 0) {
    facts.push_back({"Baseline", absl::StrCat(analysis.baseline_version())});
  }
  if (analysis.has_loss()) {
    facts.push_back({"Loss", absl::StrCat(analysis.loss())});
    facts.push_back({"Gradient norm", absl::StrCat(analysis.gradient_norm())});
  }
  if (!analysis.first_non_finite_layer().empty()) {
    facts.push_back({"First non-finite", analysis.first_non_finite_layer()});
  }
  PrintTable(facts);
  absl::PrintF("\n");

  Table table = {{"LAYER", "TYPE", "SHAPE", "MIN", "MAX", "MEAN", "STDDEV",
                  "ZEROS", "NON-FINITE", "GRADIENT", "MAX DIFF", "DIFF NORM",
                  "CHANGE"}};
  for (const api::LayerAnalysis& layer : analysis.layers()) {
    const std::string change =
        layer.change() == api::LAYER_CHANGE_UNSPECIFIED
            ? ""
            : absl::AsciiStrToLower(absl::StripPrefix(
                  api::LayerChange_Name(layer.change()), "LAYER_CHANGE_"));
    for (const api::TensorAnalysis& output : layer.outputs()) {
      table.push_back(TensorRow(output.name(), layer.type(), output, change));
    }
    for (const api::TensorAnalysis& parameter : layer.parameters()) {
      table.push_back(TensorRow("  " + parameter.name(), "", parameter));
    }
  }
  DropEmptyColumns(table);
  PrintTable(table);
  PrintNotices(analysis.notices());
}

}  // namespace reflexd::cli
