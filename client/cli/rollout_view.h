#pragma once

// How reflexctl shows canaries, shadows and comparisons.

#include <string>

#include "client/cli/output.h"
#include "reflex/v1/models.pb.h"

namespace reflexd::cli {

// "10% of new sessions and 'go2-1', and ends itself if it is worse".
std::string CanaryTermsText(
    double share,
    const google::protobuf::RepeatedPtrField<std::string>& sessions,
    const reflex::v1::CanaryRules& rules);
// The model's canary, or what became of it.
std::string CanaryText(const reflex::v1::ModelInfo& model);
// What a version is to its model: "active", "canary 10%", "shadow", "-".
std::string VersionStateText(const reflex::v1::ModelInfo& model,
                             const reflex::v1::VersionInfo& version);

void PrintComparison(const reflex::v1::CompareVersionsResponse& comparison);
void PrintShadow(const reflex::v1::ShadowReport& report);

}  // namespace reflexd::cli
