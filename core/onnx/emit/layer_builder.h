#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>

#include "core/graph/builder.h"
#include "core/onnx/emit/layout.h"
#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

// The value of a result, or its error as a Refusal.
void OrRefuse(const absl::Status& status);
template <typename T>
T OrRefuse(absl::StatusOr<T> result) {
  OrRefuse(result.status());
  return *std::move(result);
}

// A graph under construction, with the value and the layout of each term that
// is in it. It adds constants, transposes and reshapes when they are asked for,
// and each only once.
class LayerBuilder {
 public:
  // Constants by the name of the parameter. Their shapes are taken as they are.
  using Parameters = std::map<std::string, Ref>;

  explicit LayerBuilder(Program& program) : p_(program) {}

  GraphBuilder& builder() { return builder_; }
  // Keeps layers from taking the name of a port.
  void Reserve(const std::string& name) { names_.insert(name); }

  // The file's node that the following layers come from.
  void set_origin(std::string origin) { origin_ = std::move(origin); }

  // Layers that read one tensor of the file are tied.
  // By default it is named "<type>_<index>".
  ValueId Add(const std::string& type, const Options& options,
              std::vector<ValueId> inputs, const Parameters& parameters = {},
              std::string name = "");

  void Place(Ref term, ValueId value, Layout layout);
  Layout LayoutNow(Ref term) const;
  // The order of its axes in memory, or row-major if they have none.
  Ints OrderNow(Ref term) const;

  // The term in that layout, in whichever shape is at hand.
  ValueId Get(Ref term, const Layout& layout);
  ValueId Get(Ref term, const Layout& layout, const Shape& shape);
  // In a shape whose last axis has `columns` entries.
  ValueId GetRows(Ref term, const Layout& layout, int64_t columns);

  // A constant with its elements in the order of `layout`.
  Ref Arranged(Ref constant, const Layout& layout, const Shape& shape);

 private:
  struct Placed {
    ValueId value = 0;
    Layout layout;
  };

  // What parameters must have in common to be tied: their name, their constant,
  // and unless that is telling, their layer's telling ones or else its node.
  using TieKey = std::tuple<std::string, Ref, Refs, std::string>;

  TieKey KeyOf(const std::string& name, const Parameters& parameters) const;
  Tensor ValuesOf(Ref constant);
  ValueId Reshaped(ValueId value, const Shape& shape);

  Program& p_;
  GraphBuilder builder_;
  int layers_ = 0;
  std::set<std::string> names_;
  std::unordered_map<Ref, Placed> placed_;
  std::map<std::tuple<ValueId, Shape, Ints>, ValueId> transposed_;
  std::map<std::pair<ValueId, Shape>, ValueId> reshaped_;
  std::map<Ref, ValueId> constants_;
  std::string origin_;
  std::map<TieKey, std::shared_ptr<const Tensor>> tensors_;
};

std::vector<double> AsOption(const Ints& list);

}  // namespace reflexd::onnx_import
