#include "core/onnx/decide/outputs.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/graph/builder.h"

namespace reflexd::onnx_import {
namespace {

// The server cuts a status's message at 900 bytes.
constexpr size_t kMaxProblemsTold = 4;
constexpr size_t kMaxOperatorsBytes = 650;

bool DescribesModel(const std::string& name, Ref term) {
  return term != nullptr && term->constant() && term->size() <= 256 &&
         (name == "version_number" || name == "memory_size" ||
          name == "is_continuous_control" || name.ends_with("_output_shape"));
}

std::string NumbersText(Ref constant) {
  std::vector<std::string> numbers;
  for (int64_t i = 0; i < constant->size(); ++i) {
    numbers.push_back(absl::StrFormat("%.9g", constant->at(i)));
  }
  return absl::StrJoin(numbers, ",");
}

// The name of the output that is the deterministic form of `name`, or "".
std::string TwinOf(const std::string& name,
                   const std::vector<DeclaredPort>& ports,
                   const std::vector<TracedOutput>& outputs) {
  for (size_t i = 0; i < ports.size(); ++i) {
    const std::string& other = ports[i].name;
    if (outputs[i].random == nullptr && (other == "deterministic_" + name ||
                                         other == name + "_deterministic")) {
      return other;
    }
  }
  return "";
}

}  // namespace

std::string ChosenOutputs::Explain() const {
  std::vector<std::string> parts;
  if (!unknown_operators.empty()) {
    const std::string names = absl::StrJoin(unknown_operators, ", ");
    const size_t end = names.find("', ", kMaxOperatorsBytes);
    parts.push_back(absl::StrFormat(
        "it has operators that are not supported: %s%s; export the policy "
        "without them",
        names.substr(0, end), end == names.npos ? "" : "' and more"));
  }
  const size_t told = std::min(problems.size(), kMaxProblemsTold);
  parts.insert(parts.end(), problems.begin(),
               problems.begin() + static_cast<int64_t>(told));
  if (told < problems.size()) parts.emplace_back("and there are more");
  return absl::StrJoin(parts, "; ");
}

ChosenOutputs ChooseOutputs(const Model& model,
                            const std::vector<TracedOutput>& outputs) {
  const std::vector<DeclaredPort>& ports = model.graph.outputs;
  std::vector<std::string> twins(ports.size());
  bool has_twin = false;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (outputs[i].random) twins[i] = TwinOf(ports[i].name, ports, outputs);
    has_twin |= !twins[i].empty();
  }
  ChosenOutputs chosen;
  for (size_t i = 0; i < ports.size(); ++i) {
    const std::string& name = ports[i].name;
    const auto& [term, random, problems] = outputs[i];
    if (&*std::ranges::find(ports, name, &DeclaredPort::name) != &ports[i]) {
      continue;
    }
    if (random != nullptr && !twins[i].empty()) {
      chosen.notices.push_back(absl::StrFormat(
          "Output %s is left out, since it is sampled at random (%s). Read %s.",
          Quote(name), random->function, Quote(twins[i])));
      continue;
    }
    // Leaving out one without a twin is safe only if nothing waits for it.
    const bool is_extra =
        has_twin && (name == "action" || name.find("prob") != name.npos);
    if (random != nullptr && is_extra) {
      chosen.notices.push_back(absl::StrFormat(
          "Output %s is left out, since it depends on a random sample (%s).",
          Quote(name), random->function));
      continue;
    }
    for (const auto& [unknown_operator, text] : problems) {
      if (unknown_operator) {
        chosen.unknown_operators.insert(text);
      } else if (std::ranges::count(chosen.problems, text) == 0) {
        chosen.problems.push_back(text);
      }
    }
    if (DescribesModel(name, term)) {
      chosen.metadata.emplace_back(name, NumbersText(term));
    } else if (term != nullptr) {
      chosen.served.push_back(
          {name, term, std::ranges::count(ports, name, &DeclaredPort::name)});
    }
  }
  return chosen;
}

}  // namespace reflexd::onnx_import
