#include "core/formats/json.h"

#include <array>
#include <charconv>
#include <cmath>
#include <limits>

#include "core/base/status.h"
#include "core/formats/description.h"

namespace reflexd {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The double that prints as `value` does: 0.1, not 0.10000000149011612.
double Shortest(float value) {
  std::array<char, 32> digits;
  const char* end = std::to_chars(digits.begin(), digits.end(), value).ptr;
  double number = 0;
  std::from_chars(digits.data(), end, number);
  // Rounding to double and then to float can land on a neighbour.
  return static_cast<float>(number) == value ? number : value;
}

Json Encode(absl::Span<const float> values, absl::Span<const int64_t> shape) {
  if (shape.empty()) {
    if (std::isfinite(values[0])) return {Shortest(values[0])};
    return {std::string(values[0] > 0 ? "inf" : "-inf")};
  }
  if (shape.size() == 1 && !FindNonFinite(values)) {
    Json::Numbers numbers;
    numbers.reserve(values.size());
    for (const float value : values) numbers.push_back(Shortest(value));
    return {std::move(numbers)};
  }
  Json::List list;
  const size_t stride = values.size() / shape[0];
  for (size_t i = 0; i < values.size(); i += stride) {
    list.push_back(Encode(values.subspan(i, stride), shape.subspan(1)));
  }
  return {std::move(list)};
}

absl::StatusOr<float> DecodeNumber(const Json& json) {
  if (const auto* number = json.As<double>())
    return static_cast<float>(*number);
  if (const auto* text = json.As<std::string>()) {
    if (*text == "inf") return kInfinity;
    if (*text == "-inf") return -kInfinity;
  }
  return Invalid(R"(each value must be a number, "inf" or "-inf")");
}

// The shape of nested arrays, going by their first items.
Shape ShapeOf(const Json& json) {
  if (const auto* numbers = json.As<Json::Numbers>()) {
    return {std::ssize(*numbers)};
  }
  const auto* list = json.As<Json::List>();
  if (list == nullptr) return {};
  Shape shape = ShapeOf(list->front());
  shape.insert(shape.begin(), std::ssize(*list));
  return shape;
}

absl::Status Flatten(const Json& json, absl::Span<const int64_t> shape,
                     std::vector<float>& values) {
  const auto* numbers = json.As<Json::Numbers>();
  const auto* list = json.As<Json::List>();
  if (shape.empty()) {
    ASSIGN_OR_RETURN(values.emplace_back(), DecodeNumber(json));
  } else if (numbers != nullptr && shape.size() == 1 &&
             std::ssize(*numbers) == shape[0]) {
    values.insert(values.end(), numbers->begin(), numbers->end());
  } else if (list != nullptr && std::ssize(*list) == shape[0]) {
    for (const Json& item : *list) {
      RETURN_IF_ERROR(Flatten(item, shape.subspan(1), values));
    }
  } else {
    return Invalid(
        "its rows differ: after %d values comes one of shape %s where %s is "
        "needed",
        values.size(), ShapeText(ShapeOf(json)), ShapeText(shape));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Decode(const Json& json, const Shape& shape) {
  const Shape given = ShapeOf(json);
  if (given.empty()) {
    ASSIGN_OR_RETURN(const float value, DecodeNumber(json));
    return Tensor::Filled(shape, value);
  }
  if (given != shape && given != Shape{ElementCount(shape)}) {
    return Invalid("it has shape %s where %s is needed", ShapeText(given),
                   ShapeText(shape));
  }
  Tensor tensor{.shape = shape};
  RETURN_IF_ERROR(Flatten(json, given, tensor.values));
  return tensor;
}

}  // namespace

std::string WriteJson(const Graph& graph,
                      const std::optional<Example>& example) {
  const Json json = Describe(
      graph, example, [](const std::string& /*name*/, const Tensor& tensor) {
        return Encode(tensor.values, tensor.shape);
      });
  return PrintJson(json, JsonStyle::kReadable) + "\n";
}

absl::StatusOr<Checkpoint> ReadJson(absl::string_view text) {
  ASSIGN_OR_RETURN(const Json json, ParseJsonText(text));
  return ReadDescription(json, Format::kJson, Decode);
}

}  // namespace reflexd
