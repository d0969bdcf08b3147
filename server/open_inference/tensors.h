#pragma once

// Between the protocol's tensors and the values of models.

#include <vector>

#include "inference/open_inference.pb.h"
#include "server/models/inputs.h"

namespace reflexd::open_inference {

struct Datatype {
  const char* name;
  inference::DataType number;
};

Datatype DatatypeOf(ElementType type);

// Reads inputs of any numeric datatype. Reusing one allocates nothing.
class InputReader {
 public:
  // The views borrow from `request` and from this object.
  absl::Status Read(const inference::ModelInferRequest& request,
                    std::vector<InputTensor>& views);

 private:
  std::vector<std::vector<float>> decoded_;
};

// Each name once. They borrow from `request`.
absl::Status ReadOutputNames(const inference::ModelInferRequest& request,
                             std::vector<absl::string_view>& names);

// Adds the outputs that `names` lists, or all. `values` has each port's rows.
void WriteOutputs(const Graph& graph, absl::Span<const absl::string_view> names,
                  absl::Span<const int64_t> leading_axes,
                  absl::Span<const std::vector<float>> values,
                  inference::ModelInferResponse& response);

}  // namespace reflexd::open_inference
