#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/graph/graph.h"

namespace reflexd::learn {

// A tensor for each of some values of a graph, as a Backprop takes them. It is
// filled from lines that hold all of those values in turn.
class PortBatch {
 public:
  static PortBatch OfInputs(const Graph& graph) {
    PortBatch batch;
    for (const Port& port : graph.inputs()) batch.Add(graph.shape(port.value));
    return batch;
  }
  static PortBatch OfStates(const Graph& graph) {
    PortBatch batch;
    for (const State& state : graph.states()) batch.Add(state.initial->shape);
    return batch;
  }

  // Sets the axes before each value's own.
  void Resize(std::initializer_list<int64_t> leading) {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      Tensor& tensor = tensors_[i];
      tensor.shape.assign(leading);
      tensor.shape.insert(tensor.shape.end(), shapes_[i].begin(),
                          shapes_[i].end());
      tensor.values.resize(ElementCount(tensor.shape));
    }
  }

  // Fills in as many values as `line` holds, from number `first` on.
  void Put(int64_t place, absl::Span<const float> line, size_t first = 0) {
    for (size_t i = first; !line.empty(); ++i) {
      std::copy_n(line.data(), sizes_[i],
                  tensors_[i].values.data() + place * sizes_[i]);
      line.remove_prefix(sizes_[i]);
    }
  }

  const std::vector<Tensor>& tensors() const { return tensors_; }

 private:
  void Add(const Shape& shape) {
    shapes_.push_back(shape);
    sizes_.push_back(ElementCount(shape));
    tensors_.emplace_back();
  }

  std::vector<Shape> shapes_;
  std::vector<int64_t> sizes_;
  std::vector<Tensor> tensors_;
};

}  // namespace reflexd::learn
