#pragma once

// Samples of a policy, and whether they fit a distribution. The keys are fixed,
// and each check allows five standard errors.

#include <vector>

#include "core/plan/plan.h"
#include "tests/support/testing.h"

namespace reflexd {

// For each value of all output ports in turn, its results in many sessions.
using Samples = std::vector<std::vector<float>>;

// For a graph with one input port. A recurrent one takes its first step.
Samples SamplesOf(const Graph& graph, const std::vector<float>& input,
                  Acting acting);
// The values of all output ports. It ends the test if a plain step draws.
std::vector<float> PlainResultOf(const Graph& graph,
                                 const std::vector<float>& input);

// Their atanh.
std::vector<float> Unsquashed(std::vector<float> values);

testing::AssertionResult HasMoments(absl::Span<const float> values, double mean,
                                    double stddev);
// Of the values 0, 1 and so on.
testing::AssertionResult HasFrequencies(absl::Span<const float> values,
                                        const std::vector<double>& chances);
testing::AssertionResult AreUncorrelated(absl::Span<const float> a,
                                         absl::Span<const float> b);

}  // namespace reflexd
