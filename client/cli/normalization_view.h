#pragma once

// How reflexctl shows a layer's statistics.

#include <string>

#include "absl/strings/string_view.h"
#include "reflex/v1/normalization.pb.h"

namespace reflexd::cli {

// One line: the version, the layer, the revision and the counts.
std::string StatisticsText(const reflex::v1::Normalization& statistics);
// What follows that line: the shifts, the features and the notices.
void PrintStatisticsInFull(const reflex::v1::Normalization& statistics);
// `subject` is the sentence up to its verb, such as "it moved".
void PrintShift(absl::string_view subject,
                const reflex::v1::ActionShift& shift);

}  // namespace reflexd::cli
