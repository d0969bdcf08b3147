#include "client/cli/normalization_view.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/output.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

void PrintFeatures(const api::Normalization& statistics) {
  const api::Moments& gathered = statistics.gathered();
  Table table = {{"FEATURE", "MEAN", "STDDEV"}};
  if (statistics.drift_size() > 0) {
    absl::PrintF("drift is in stddevs, over %d recent steps\n",
                 statistics.recent_rows());
    table[0].emplace_back("DRIFT");
  }
  if (statistics.outliers_size() > 0) table[0].emplace_back("OUTLIERS");
  if (gathered.count() > 0) {
    absl::PrintF("rows gathered and not yet applied: %.15g\n",
                 gathered.count());
    table[0].insert(table[0].end(), {"GATHERED MEAN", "GATHERED STDDEV"});
  }
  for (int i = 0;
       i < std::min(statistics.mean_size(), statistics.stddev_size()); ++i) {
    table.push_back(
        {i < statistics.feature_names_size() ? statistics.feature_names(i)
                                             : absl::StrCat(i),
         FloatText(statistics.mean(i)), FloatText(statistics.stddev(i))});
    if (i < statistics.drift_size())
      table.back().push_back(absl::StrFormat("%+.2f", statistics.drift(i)));
    if (i < statistics.outliers_size())
      table.back().push_back(absl::StrCat(statistics.outliers(i)));
    if (gathered.count() > 0 &&
        i < std::min(gathered.mean_size(), gathered.variance_size())) {
      table.back().push_back(absl::StrCat(gathered.mean(i)));
      table.back().push_back(absl::StrCat(std::sqrt(gathered.variance(i))));
    }
  }
  PrintTable(table);
}

}  // namespace

std::string StatisticsText(const api::Normalization& statistics) {
  std::string text =
      absl::StrFormat("version %d, layer %s, revision %d", statistics.version(),
                      Quote(statistics.layer()), statistics.revision());
  if (statistics.count() > 0)
    absl::StrAppendFormat(&text, ", rows: %.15g", statistics.count());
  if (statistics.batches() > 0)
    absl::StrAppendFormat(&text, ", batches: %.15g", statistics.batches());
  if (statistics.epsilon() > 0)
    absl::StrAppend(&text, ", epsilon: ", statistics.epsilon());
  if (statistics.variance_epsilon() > 0) {
    absl::StrAppend(&text,
                    ", variance epsilon: ", statistics.variance_epsilon());
  }
  return statistics.frozen() ? text + ", frozen" : text;
}

void PrintStatisticsInFull(const api::Normalization& statistics) {
  if (statistics.action_shift().rows() > 0)
    PrintShift("this revision moved", statistics.action_shift());
  if (statistics.has_automatic_shift()) {
    PrintShift("all automatic updates together moved",
               statistics.automatic_shift());
  }
  PrintFeatures(statistics);
  PrintNotices(statistics.notices());
}

void PrintShift(absl::string_view subject, const api::ActionShift& shift) {
  if (shift.rows() == 0) {
    absl::PrintF(
        "there were no recent steps to try it on, so how far the actions move "
        "is not known\n");
    return;
  }
  absl::PrintF("%s the actions by %s (%s by up to %.3g), on %d recent %s\n",
               subject,
               std::isfinite(shift.relative())
                   ? absl::StrFormat("%.3g of their spread", shift.relative())
                   : "far more than they vary",
               Quote(shift.output()), shift.largest(), shift.rows(),
               shift.rows() == 1 ? "step" : "steps");
}

}  // namespace reflexd::cli
