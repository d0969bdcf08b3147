#include "core/formats/digest.h"

#include <map>
#include <vector>

#include "core/base/sha256.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

// Feeds a hash so that no two sequences of items give the same bytes.
class Hasher {
 public:
  void Add(int64_t number) { AddBytes(&number, sizeof(number)); }
  void Add(bool flag) { Add(int64_t{flag}); }
  void Add(double number) { AddBytes(&number, sizeof(number)); }

  void Add(absl::string_view text) {
    Add(std::ssize(text));
    hash_.Update(text);
  }

  template <typename T>
  void Add(const std::vector<T>& numbers) {
    Add(std::ssize(numbers));
    AddBytes(numbers.data(), numbers.size() * sizeof(T));
  }

  void Add(const Tensor& tensor) {
    Add(tensor.shape);
    Add(tensor.values);
  }

  void Add(const Options& options) {
    Add(std::ssize(options));
    for (const auto& [name, option] : options) {
      Add(name);
      Add(static_cast<int64_t>(option.index()));
      std::visit([this](const auto& value) { Add(value); }, option);
    }
  }

  std::string Finish() { return hash_.FinishHex(); }

 private:
  void AddBytes(const void* data, size_t size) {
    hash_.Update({static_cast<const char*>(data), size});
  }

  Sha256 hash_;
};

// Numbers values by role, whatever order the graph was assembled in.
std::vector<int64_t> CanonicalNumbers(const Graph& graph) {
  std::vector<int64_t> numbers(graph.values().size());
  int64_t next = 0;
  for (const Port& port : graph.inputs()) numbers[port.value] = next++;
  for (const State& state : graph.states()) numbers[state.current] = next++;
  for (const Node& node : graph.nodes()) {
    for (const ValueId output : node.outputs) numbers[output] = next++;
  }
  return numbers;
}

}  // namespace

std::string WeightsDigest(const Graph& graph) {
  const std::vector<int64_t> numbers = CanonicalNumbers(graph);
  Hasher hasher;
  hasher.Add(std::ssize(graph.inputs()));
  for (const Port& port : graph.inputs()) hasher.Add(graph.shape(port.value));
  hasher.Add(std::ssize(graph.states()));
  for (const State& state : graph.states()) {
    hasher.Add(*state.initial);
    hasher.Add(numbers[state.next]);
  }
  std::map<const Tensor*, int64_t> tensor_numbers;
  hasher.Add(std::ssize(graph.nodes()));
  for (const Node& node : graph.nodes()) {
    hasher.Add(node.layer->type());
    hasher.Add(std::ssize(node.inputs));
    for (const ValueId input : node.inputs) hasher.Add(numbers[input]);
    if (node.layer->type() == Standardize::kType) continue;
    hasher.Add(node.layer->options());
    for (const Parameter& parameter : node.parameters) {
      const auto [entry, is_new] = tensor_numbers.try_emplace(
          parameter.tensor.get(), std::ssize(tensor_numbers));
      if (is_new) {
        hasher.Add(*parameter.tensor);
      } else {
        hasher.Add(-1 - entry->second);  // A tensor starts with its rank.
      }
    }
  }
  for (const Port& port : graph.outputs()) hasher.Add(numbers[port.value]);
  return hasher.Finish();
}

}  // namespace reflexd
