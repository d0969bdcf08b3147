#include "server/services/convert.h"

#include <cstring>
#include <limits>
#include <type_traits>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/builder.h"

namespace reflexd {
namespace {

constexpr int64_t kLargestExactInteger = int64_t{1} << 24;

template <typename T>
absl::StatusOr<InputValues> DecodeAs(const std::string& raw,
                                     std::vector<float>& values,
                                     int64_t largest = kLargestExactInteger) {
  if (raw.size() % sizeof(T) != 0) {
    return Invalid("'raw' has %d bytes, but each element of its dtype has %d",
                   raw.size(), sizeof(T));
  }
  values.resize(raw.size() / sizeof(T));
  for (size_t i = 0; i < values.size(); ++i) {
    T element;
    std::memcpy(&element, raw.data() + i * sizeof(T), sizeof(T));
    if constexpr (std::is_integral_v<T>) {
      if (element > largest || element < -largest) {
        return Invalid("element %d is %d, beyond the limit of +-%d", i, element,
                       largest);
      }
    }
    values[i] = static_cast<float>(element);
  }
  return InputValues(values);
}

absl::StatusOr<InputValues> ViewRaw(const api::Tensor& tensor,
                                    std::vector<float>& values) {
  if (!tensor.values().empty()) {
    return Invalid("it has both 'values' and 'raw'; send only one");
  }
  switch (tensor.dtype()) {
    case api::DATA_TYPE_UNSPECIFIED:
    case api::DATA_TYPE_FLOAT32:
      return DecodeAs<float>(tensor.raw(), values);
    case api::DATA_TYPE_FLOAT64:
      return DecodeAs<double>(tensor.raw(), values);
    case api::DATA_TYPE_UINT8:
      return InputValues::OfBytes(tensor.raw().data(), tensor.raw().size());
    case api::DATA_TYPE_INT32:
      return DecodeAs<int32_t>(tensor.raw(), values);
    case api::DATA_TYPE_INT64:
      return DecodeAs<int64_t>(tensor.raw(), values);
    case api::DATA_TYPE_BOOL:
      return DecodeAs<uint8_t>(tensor.raw(), values, 1);
    default:
      return Invalid("this server does not know dtype %d", tensor.dtype());
  }
}

}  // namespace

absl::StatusOr<InputTensor> ViewTensor(const api::Tensor& tensor,
                                       std::vector<float>& decoded) {
  InputTensor view{tensor.name(), tensor.shape(), tensor.values()};
  if (tensor.raw().empty()) return view;
  const absl::StatusOr<InputValues> values = ViewRaw(tensor, decoded);
  if (values.ok()) {
    view.values = *values;
    view.integers = tensor.dtype() == api::DATA_TYPE_INT32 ||
                    tensor.dtype() == api::DATA_TYPE_INT64;
    return view;
  }
  return Within(
      tensor.name().empty() ? "the tensor" : "tensor " + Quote(tensor.name()),
      values.status());
}

absl::Status TensorReader::Read(const Repeated<api::Tensor>& tensors,
                                std::vector<InputTensor>& views) {
  if (tensors.size() > kMaxPorts) {
    return Invalid("the request has %d tensors; no model takes more than %d",
                   tensors.size(), kMaxPorts);
  }
  views.clear();
  if (std::ssize(decoded_) < tensors.size()) decoded_.resize(tensors.size());
  for (const api::Tensor& tensor : tensors) {
    ASSIGN_OR_RETURN(const InputTensor view,
                     ViewTensor(tensor, decoded_[views.size()]));
    views.push_back(view);
  }
  return absl::OkStatus();
}

float* AddOutput(const Graph& graph, const Port& port,
                 absl::Span<const int64_t> leading_axes,
                 Repeated<api::Tensor>& tensors) {
  api::Tensor& tensor = *tensors.Add();
  tensor.set_name(port.name);
  for (const int64_t size : leading_axes) tensor.add_shape(size);
  for (const int64_t size : graph.shape(port.value)) tensor.add_shape(size);
  const auto count = static_cast<int>(ElementCount(tensor.shape()));
  tensor.mutable_values()->Reserve(count);
  return tensor.mutable_values()->AddNAlreadyReserved(count);
}

void ViewStrings(const Repeated<std::string>& strings,
                 std::vector<absl::string_view>& views) {
  views.assign(strings.begin(), strings.end());
}

absl::StatusOr<TimePoint> DeadlineAfter(
    TimePoint start, const google::protobuf::Duration& timeout) {
  if (timeout.seconds() < 0 || timeout.nanos() < 0) {
    return Invalid("'timeout' is negative; leave it out for no limit");
  }
  constexpr int64_t kLongestSeconds = std::numeric_limits<int32_t>::max();
  if (timeout.seconds() > kLongestSeconds ||
      (timeout.seconds() == 0 && timeout.nanos() == 0)) {
    return kNever;
  }
  return start + std::chrono::seconds(timeout.seconds()) +
         std::chrono::nanoseconds(timeout.nanos());
}

}  // namespace reflexd
