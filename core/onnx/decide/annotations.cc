#include "core/onnx/decide/annotations.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/base/sha256.h"
#include "core/base/text.h"
#include "core/graph/builder.h"
#include "core/layers/standardize.h"

namespace reflexd::onnx_import {
namespace {

constexpr char kStateKey[] = "reflexd.state.";
constexpr char kInitialKey[] = "reflexd.initial.";
constexpr char kNormalizerKey[] = "reflexd.normalizer.";
constexpr char kExampleKey[] = "reflexd.example.";
constexpr char kNoticeKey[] = "reflexd.notice.";

constexpr size_t kMaxAnnotatedNotices = 32;
constexpr size_t kMaxAnnotatedNoticeBytes = 1024;
constexpr double kMaxAnnotatedRows = 1e18;

[[noreturn]] void RefuseEntry(const std::string& key, const std::string& why) {
  Refuse(
      "its metadata entry %s %s; the file was changed after reflexd-convert "
      "wrote it, so convert the policy again",
      Quote(key), why);
}

std::string DecodeEntry(const std::string& key, absl::string_view text) {
  std::string bytes;
  if (!absl::Base64Unescape(text, &bytes)) RefuseEntry(key, "is not base64");
  return bytes;
}

}  // namespace

Annotations::Annotations(const Model& model) : model_(model) {
  for (const auto& [key, text] : model.metadata) {
    if (Consumes(key)) entries_[key] = text;
  }
  if (Under(kExampleKey).empty()) return;
  steps_ = Length(absl::StrCat(kExampleKey, "steps"));
  rows_ = Length(absl::StrCat(kExampleKey, "rows"));
  CheckWeights();
}

bool Annotations::Consumes(absl::string_view key) {
  return std::ranges::any_of(
      std::initializer_list<const char*>{kStateKey, kInitialKey, kNormalizerKey,
                                         kExampleKey, kNoticeKey},
      [&](const char* prefix) { return absl::StartsWith(key, prefix); });
}

OnnxOptions Annotations::Complete(OnnxOptions options) const {
  const Entries states = Under(kStateKey);
  if (states.empty() && !has_example()) return options;
  if (!options.Settings().empty()) {
    Refuse(
        "the file declares its own ports and state, so it takes no import "
        "options; leave them out, and give reflexd-convert --state if a port "
        "is to be state");
  }
  options.batch_axis = true;
  options.hidden_state = "reset";
  std::set<std::string> paired;
  for (const auto& [input, output] : states) {
    options.states.emplace_back(input, output);
    paired.insert({input, std::string(output)});
  }
  for (const auto* ports : {&model_.graph.inputs, &model_.graph.outputs}) {
    for (const DeclaredPort& port : *ports) {
      if (!paired.contains(port.name)) options.not_state.push_back(port.name);
    }
  }
  OrRefuse(options.Check());
  return options;
}

bool Annotations::DeclaresState(const std::string& input) const {
  return entries_.contains(kStateKey + input);
}

std::optional<Tensor> Annotations::FirstValue(const std::string& input,
                                              const Shape& shape) const {
  if (!entries_.contains(kInitialKey + input)) return std::nullopt;
  return ReadTensor(kInitialKey + input, shape);
}

// A layer is known by its mean, since no name outlasts an exporter.
Graph Annotations::WithCounts(Graph graph) const {
  std::map<std::string, double> rows_by_mean;
  for (const auto& [name, text] : Under(kNormalizerKey)) {
    const std::string key = kNormalizerKey + name;
    const std::pair<absl::string_view, absl::string_view> words =
        absl::StrSplit(text, ' ');
    double rows = 0;
    if (!absl::SimpleAtod(words.first, &rows) ||
        !(rows > 0 && rows <= kMaxAnnotatedRows)) {
      RefuseEntry(key, "does not start with a count of rows");
    }
    rows_by_mean[DecodeEntry(key, words.second)] = rows;
  }
  for (size_t n = 0; n < graph.nodes().size(); ++n) {
    const Node& node = graph.nodes()[n];
    if (node.layer->type() != Standardize::kType) continue;
    const auto mean = node.parameter(Standardize::kMean);
    const auto precision = node.parameter(Standardize::kPrecision);
    const auto found =
        rows_by_mean.find({reinterpret_cast<const char*>(mean.data()),
                           mean.size() * sizeof(float)});
    if (found == rows_by_mean.end()) continue;
    const auto counted = std::make_shared<Standardize>(
        RunningStatistics{.rows = found->second},
        static_cast<const Standardize&>(*node.layer).epsilon());
    graph = OrRefuse(graph.WithNode(
        n, counted,
        {{mean.begin(), mean.end()}, {precision.begin(), precision.end()}}));
  }
  return graph;
}

bool Annotations::ExampleHasKeyedNoise() const {
  const auto found = entries_.find(absl::StrCat(kExampleKey, "noise"));
  return found != entries_.end() && found->second == "keyed";
}

std::vector<Tensor> Annotations::ExampleOf(const Graph& graph,
                                           const std::vector<Port>& ports,
                                           const char* side) const {
  std::vector<Tensor> tensors;
  for (const Port& port : ports) {
    Shape shape = graph.shape(port.value);
    shape.insert(shape.begin(), {steps_, rows_});
    tensors.push_back(
        ReadTensor(absl::StrCat(kExampleKey, side, ".", port.name), shape));
  }
  return tensors;
}

std::vector<std::string> Annotations::Notices() const {
  std::vector<std::string> notices;
  for (const auto& [name, text] : Under(kNoticeKey)) {
    if (notices.size() == kMaxAnnotatedNotices) break;
    notices.push_back(Printable(text.substr(0, kMaxAnnotatedNoticeBytes)));
  }
  return notices;
}

Annotations::Entries Annotations::Under(const std::string& prefix) const {
  Entries found;
  for (auto entry = entries_.lower_bound(prefix);
       entry != entries_.end() && entry->first.starts_with(prefix); ++entry) {
    found[entry->first.substr(prefix.size())] = entry->second;
  }
  return found;
}

int64_t Annotations::Length(const std::string& key) const {
  const auto found = entries_.find(key);
  int64_t length = 0;
  if (found == entries_.end() || !absl::SimpleAtoi(found->second, &length) ||
      length < 1) {
    RefuseEntry(key, "must be a whole number of 1 or more");
  }
  return length;
}

// A replay misses a change to a unit that the example leaves dead or saturated.
void Annotations::CheckWeights() const {
  const auto found = entries_.find(absl::StrCat(kExampleKey, "weights"));
  if (found == entries_.end()) return;
  Sha256 hash;
  for (const auto& [name, tensor] : model_.graph.initializers) {
    if (tensor.type != Type::kFloat || tensor.values == nullptr) continue;
    const std::vector<float>& values = tensor.values->floats;
    hash.Update({reinterpret_cast<const char*>(values.data()),
                 values.size() * sizeof(float)});
  }
  if (hash.FinishHex() == found->second) return;
  Refuse(
      "its weights do not match its own example, which was made with others; "
      "the file is damaged or was changed, so convert the policy again");
}

Tensor Annotations::ReadTensor(const std::string& key,
                               const Shape& shape) const {
  const auto found = entries_.find(key);
  if (found == entries_.end()) RefuseEntry(key, "is missing");
  const std::string bytes = DecodeEntry(key, found->second);
  const absl::StatusOr<int64_t> count =
      CheckedElementCount(shape, kMaxValueSize);
  if (!count.ok() || std::cmp_not_equal(*count * sizeof(float), bytes.size())) {
    RefuseEntry(key, "does not hold floats of shape " + ShapeText(shape));
  }
  Tensor tensor = Tensor::Filled(shape, 0);
  std::memcpy(tensor.values.data(), bytes.data(), bytes.size());
  return tensor;
}

}  // namespace reflexd::onnx_import
