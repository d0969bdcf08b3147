#include "core/onnx/decide/ports.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/base/text.h"
#include "core/graph/builder.h"

namespace reflexd::onnx_import {
namespace {

// The name by which the options know a symbolic axis.
std::string SymbolOf(const DeclaredPort& port, size_t axis) {
  const std::string& symbol = (*port.dimensions)[axis].symbol;
  return symbol.empty() ? absl::StrCat(port.name, "[", axis, "]") : symbol;
}

void CheckDeclared(const DeclaredPort& port) {
  if (!port.type) {
    Refuse("input %s is not a tensor of numbers", Quote(port.name));
  }
  if (!port.dimensions) {
    Refuse("input %s declares no shape; export it with one", Quote(port.name));
  }
}

}  // namespace

std::vector<InputShape> InputShapes(const std::vector<DeclaredPort>& inputs,
                                    const OnnxOptions& options) {
  if (std::ssize(inputs) > 2 * kMaxPorts) {
    Refuse("the model has more than the limit of %d inputs", kMaxPorts);
  }
  std::set<std::string> symbols;
  std::set<std::string> leading;
  for (const DeclaredPort& port : inputs) {
    CheckDeclared(port);
    for (size_t axis = 0; axis < port.dimensions->size(); ++axis) {
      if ((*port.dimensions)[axis].length) continue;
      symbols.insert(SymbolOf(port, axis));
      if (axis == 0) leading.insert(SymbolOf(port, axis));
    }
  }
  for (const auto& [name, length] : options.dimensions) {
    if (!symbols.contains(name)) {
      Refuse("option dim: no input has a symbolic axis named %s", Quote(name));
    }
  }

  std::vector<InputShape> shapes;
  for (const DeclaredPort& port : inputs) {
    InputShape& input = shapes.emplace_back();
    Ints open;
    for (const Dimension& dimension : *port.dimensions) {
      const size_t axis = input.shape.size();
      const auto given = options.dimensions.find(SymbolOf(port, axis));
      const bool is_given = given != options.dimensions.end();
      if (!dimension.length && !is_given)
        open.push_back(std::ssize(input.shape));
      input.shape.push_back(
          dimension.length.value_or(is_given ? given->second : 1));
    }
    input.open = open;
    const auto likelihood = [&](int64_t axis) {
      const std::string symbol = SymbolOf(port, axis);
      return absl::StrContains(absl::AsciiStrToLower(symbol), "batch") ? 2
             : leading.contains(symbol)                                ? 1
                                                                       : 0;
    };
    const auto likeliest = std::ranges::max_element(open, {}, likelihood);
    if (likeliest != open.end() && likelihood(*likeliest) > 0) {
      input.batch_axis = *likeliest;
      input.batch_symbol = (*port.dimensions)[*likeliest].symbol;
      open.erase(likeliest);
    }
    if (!open.empty()) input.guessed = SymbolOf(port, open[0]);
  }
  return shapes;
}

int64_t FixedBatchAxis(const Shape& shape, int64_t rows, bool sequence_first) {
  const bool second = shape.size() == 3 && shape[1] == rows;
  if (!shape.empty() && shape[0] == rows && !(second && sequence_first))
    return 0;
  return second ? 1 : kNoAxis;
}

int64_t OutputBatchAxis(const Shape& shape, const DeclaredPort& declared,
                        const std::set<std::string>& batch_symbols) {
  if (declared.dimensions && declared.dimensions->size() == shape.size()) {
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      const std::string& symbol = (*declared.dimensions)[axis].symbol;
      if (shape[axis] == 1 && batch_symbols.contains(symbol)) return axis;
    }
  }
  return FixedBatchAxis(shape, 1);
}

Shape WithoutAxis(Shape shape, int64_t axis) {
  if (axis != kNoAxis) shape.erase(shape.begin() + axis);
  return shape;
}

Shape Squeezed(Shape shape) {
  std::erase(shape, 1);
  return WithRank(shape, 1);
}

}  // namespace reflexd::onnx_import
