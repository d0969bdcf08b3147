#pragma once

// Between the API's messages and the server's own types.

#include <google/protobuf/duration.pb.h>

#include <vector>

#include "reflex/v1/tensor.pb.h"
#include "server/models/inputs.h"
#include "server/observe/clock.h"

namespace reflexd {

namespace api = ::reflex::v1;

template <typename T>
using Repeated = google::protobuf::RepeatedPtrField<T>;

// Presents a tensor as floats, or as bytes if it is uint8. The view borrows
// from both arguments.
absl::StatusOr<InputTensor> ViewTensor(const api::Tensor& tensor,
                                       std::vector<float>& decoded);

// The same for several. Reusing one allocates nothing.
class TensorReader {
 public:
  // The views borrow from `tensors` and from this object.
  absl::Status Read(const Repeated<api::Tensor>& tensors,
                    std::vector<InputTensor>& views);

 private:
  std::vector<std::vector<float>> decoded_;
};

// Adds a tensor for an output port, and returns its values to be filled in.
float* AddOutput(const Graph& graph, const Port& port,
                 absl::Span<const int64_t> leading_axes,
                 Repeated<api::Tensor>& tensors);

void ViewStrings(const Repeated<std::string>& strings,
                 std::vector<absl::string_view>& views);

// A `timeout` of zero is never.
absl::StatusOr<TimePoint> DeadlineAfter(
    TimePoint start, const google::protobuf::Duration& timeout);

}  // namespace reflexd
