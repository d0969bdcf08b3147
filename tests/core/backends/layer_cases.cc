#include "tests/core/backends/layer_cases.h"

#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/random.h"
#include "core/formats/json.h"
#include "core/layers/activation.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using absl::StrFormat;

struct Row {
  std::string name;
  // The inputs a, b, c and d. "[3] bool" gives a type too.
  std::vector<std::string> inputs;
  std::string layers;
  std::string rest = {};  // Further members of the description.
};

std::string Members(const Row& row) {
  std::vector<std::string> ports;
  for (const std::string& input : row.inputs) {
    const size_t end = input.find(']') + 1;
    ports.push_back(
        StrFormat(R"({"name": "%c", "shape": %s, "dtype": "%s"})",
                  'a' + ports.size(), input.substr(0, end),
                  end < input.size() ? input.substr(end + 1) : "float32"));
  }
  return StrFormat(R"("inputs": [%s], "layers": [%s]%s)",
                   absl::StrJoin(ports, ","), row.layers, row.rest);
}

constexpr char kBothOutputs[] =
    R"(, "outputs": [{"value": "p"}, {"name": "second", "value": "p:1"}])";

// clang-format off
std::vector<Row> Rows() {
  return {
    {"combination", {"[37]"}, R"({"type": "dense", "out": 21})"},
    {"combination_wide", {"[19]"}, R"({"type": "dense", "out": 211})"},
    {"combination_1x1", {"[1]"}, R"({"type": "dense", "out": 1})"},
    {"combination_over_lines", {"[3, 5]"}, R"({"type": "dense", "out": 7})"},
    {"combination_no_bias", {"[9]"}, R"({"type": "dense", "out": 5, "bias": false})"},
    {"elu_alpha", {"[9]"}, R"({"type": "activation", "function": "elu", "alpha": 0.25})"},
    {"standardize", {"[2, 19]"}, R"({"type": "standardize"})"},
    {"bound", {"[2, 19]"}, R"({"type": "bound", "parameters": {"lower": -0.7, "upper": 0.3}})"},
    {"range_check", {"[2, 19]"}, R"({"type": "range_check", "lowest": -100, "highest": 100})"},
    {"sample_and_squash", {"[2, 38]"}, R"({"type": "sample_and_squash"})"},
    {"gru", {"[11]"}, R"({"type": "gru", "hidden": 19})"},
    {"gru_wide", {"[5]"}, R"({"type": "gru", "hidden": 70})"},
    {"gru_fast_tanh", {"[11]"}, R"({"type": "gru", "hidden": 19, "fast_tanh": true})"},
    {"lstm", {"[11]"}, R"({"type": "lstm", "hidden": 19, "name": "p"})", kBothOutputs},
    {"lstm_wide", {"[5]"}, R"({"type": "lstm", "hidden": 53})"},
    {"history", {"[2, 3]"}, R"({"type": "history", "length": 3})"},
    {"history_of_one", {"[3]"}, R"({"type": "history", "length": 1})"},
    {"stack", {"[6]"}, R"({"type": "standardize"}, {"type": "dense", "out": 16, "activation": "relu"},
        {"type": "gru", "hidden": 16}, {"type": "lstm", "hidden": 9}, {"type": "dense", "out": 4})"},
    {"feedback", {"[4]"}, R"({"type": "concat", "inputs": ["a", "last", "older"]}, {"type": "layer_norm"},
        {"type": "dropout", "rate": 0.25}, {"type": "dense", "out": 3, "activation": "tanh", "name": "action"})",
        R"(, "states": [{"name": "last", "shape": [3], "next": "action"}, {"name": "older", "shape": [3], "next": "last"},
                        {"name": "fixed", "shape": [2], "next": "fixed"}])"},
    {"loop", {"[5]", "[5]"}, R"({"type": "loop", "turns": 3, "name": "turn", "inputs": ["a", "b"]},
        {"type": "constant", "shape": [3, 5], "trained": true, "name": "table"},
        {"type": "gather", "inputs": ["table", "turn"], "name": "entry"},
        {"type": "dense", "out": 5, "inputs": ["a"], "name": "once"},
        {"type": "add", "inputs": ["turn:2", "entry", "once"]}, {"type": "standardize"},
        {"type": "dropout", "rate": 0.25}, {"type": "dense", "out": 5, "activation": "tanh", "name": "next"},
        {"type": "loop_end", "inputs": ["turn", "next", "turn:1", "next"], "name": "end"},
        {"type": "add", "inputs": ["end", "end:1"], "name": "both"},
        {"type": "arithmetic", "operation": "add", "inputs": ["both", "end:2"]})"},
    {"loops_in_a_row", {"[4, 3]"}, R"({"type": "convolution", "filters": 3, "kernel": 1, "name": "once"},
        {"type": "loop", "turns": 2, "name": "first", "inputs": ["a"]},
        {"type": "add", "inputs": ["once", "first:1"], "activation": "tanh", "name": "sum"},
        {"type": "loop_end", "inputs": ["first", "sum"]}, {"type": "loop", "turns": 2, "name": "second"},
        {"type": "convolution", "filters": 3, "kernel": 3, "padding": 1, "inputs": ["second:1"], "name": "main"},
        {"type": "add", "inputs": ["main", "second:1"], "activation": "tanh", "name": "block"},
        {"type": "loop_end", "inputs": ["second", "block"]})"},
    {"add", {"[2, 9]", "[2, 9]"}, R"({"type": "add", "inputs": ["a", "b", "a"]})"},
    {"select", {"[2, 1] bool", "[2, 9]", "[9]"}, R"({"type": "select", "inputs": ["a", "b", "c"]})"},
    {"constant", {"[3, 2, 5]"}, R"({"type": "constant", "shape": [3, 1, 5], "trained": true, "name": "k"},
        {"type": "arithmetic", "operation": "multiply", "inputs": ["a", "k"]})"},
    {"constant_matrix", {"[2, 3, 5]"}, R"({"type": "constant", "shape": [5, 4], "trained": true, "name": "k"},
        {"type": "matmul", "inputs": ["a", "k"], "name": "right"},
        {"type": "constant", "shape": [2, 3], "trained": true, "name": "j"},
        {"type": "matmul", "inputs": ["j", "right"]})"},
    {"matmul", {"[2, 1, 7, 5]", "[3, 5, 19]"}, R"({"type": "matmul", "inputs": ["a", "b"]})"},
    {"dropout", {"[40]"}, R"({"type": "dropout", "rate": 0.3})"},
    {"batch_norm", {"[3, 11]"}, R"({"type": "batch_norm"})"},
    {"batch_norm_folded", {"[4, 5]"}, R"({"type": "dense", "out": 9, "bias": false}, {"type": "batch_norm", "activation": "relu"})"},
    {"layer_norm", {"[3, 21]"}, R"({"type": "layer_norm"})"},
    {"layer_norm_plain", {"[5]"}, R"({"type": "layer_norm", "affine": false, "epsilon": 0.01})"},
    {"scale", {"[2, 6]"}, R"({"type": "activation", "function": "exp"},
        {"type": "scale", "method": "none,min_max,mean_std,std,log,image"})"},
    {"unscale", {"[2, 6]"}, R"({"type": "unscale", "method": "none,min_max,mean_std,std,log,image"})"},
    {"flat", {"[2, 3, 4]"}, R"({"type": "flat"})"},
    {"reshape", {"[2, 3, 4]"}, R"({"type": "reshape", "shape": [4, -1]}, {"type": "dense", "out": 2})"},
    {"transpose", {"[5, 6, 9]"}, R"({"type": "transpose", "axes": [1, 2, 0]})"},
    {"slice", {"[5, 9]"}, R"({"type": "slice", "start": 6, "count": 3, "step": -3})"},
    {"concat", {"[2, 3, 4]", "[2, 1, 4]"}, R"({"type": "concat", "axis": 1, "inputs": ["a", "b", "a"]})"},
    {"expand", {"[3, 1]"}, R"({"type": "expand", "shape": [2, 3, 9]})"},
    {"pad", {"[2, 3]"}, R"({"type": "pad", "before": [1, 0], "after": [2, 3], "value": 0.5})"},
    {"gather", {"[2, 5, 3]", "[4] int64"}, R"({"type": "gather", "axis": 1, "inputs": ["a", "b"]})"},
    {"embedding", {"[5] int64"}, R"({"type": "embedding_lookup", "vocabulary": 4, "dim": 10, "padding_id": 1,
        "scale": true, "positional": "halves"})"},
    {"embedding_zero_padding", {"[2, 3] int32"}, R"({"type": "embedding_lookup", "vocabulary": 3, "dim": 4,
        "padding_id": 0, "zero_padding_output": true, "positional": "interleaved"})"},
    {"self_attention", {"[5, 12]"}, R"({"type": "multi_head_projection", "heads": 3, "name": "q"},
        {"type": "multi_head_projection", "heads": 3, "name": "k", "inputs": ["a"]},
        {"type": "multi_head_projection", "heads": 3, "name": "v", "inputs": ["a"]},
        {"type": "attention", "inputs": ["q", "k", "v"], "causal": true, "dropout": 0.2}, {"type": "merge"})"},
    {"masked_cross_attention", {"[2, 4, 5]", "[2, 3, 5]", "[2, 3, 9]", "[3] bool"},
        R"({"type": "attention", "inputs": ["a", "b", "c", "d"]})"},
    {"convolution", {"[7, 6, 3]"}, R"({"type": "convolution", "filters": 19, "kernel": 3, "padding": 1, "activation": "relu"})"},
    {"convolution_uneven", {"[7, 8, 4]"}, R"({"type": "convolution", "filters": 6, "kernel": [3, 2], "stride": [2, 1],
        "dilation": [1, 2], "padding": [0, 1, 2, 1], "groups": 2, "bias": false})"},
    {"convolution_depthwise", {"[5, 4, 10]"}, R"({"type": "convolution", "filters": 10, "groups": 10, "kernel": 3,
        "padding": "same", "activation": "silu"})"},
    {"convolution_1d", {"[9, 3]"}, R"({"type": "convolution", "filters": 5, "kernel": 4, "stride": 2})"},
    {"residual_block", {"[4, 4, 5]"}, R"({"type": "convolution", "filters": 5, "kernel": 3, "padding": 1},
        {"type": "batch_norm", "name": "main"}, {"type": "add", "inputs": ["main", "a"], "activation": "relu"})"},
    {"max_pool", {"[6, 6, 9]"}, R"({"type": "pool", "kernel": 2})"},
    {"max_pool_indices", {"[7, 6, 3]"}, R"({"type": "pool", "kernel": 3, "stride": 2, "padding": [0, 1, 0, 2],
        "dilation": [2, 1], "indices": true, "name": "p"})", kBothOutputs},
    {"average_pool", {"[6, 5, 9]"}, R"({"type": "pool", "method": "average", "kernel": 3, "stride": 2, "padding": 1})"},
    {"average_pool_of_real_cells", {"[6, 5, 2]"}, R"({"type": "pool", "method": "average", "kernel": 3, "stride": 2,
        "padding": 1, "count_include_pad": false, "ceil_mode": true})"},
    {"adaptive_max_pool", {"[5, 7, 3]"}, R"({"type": "adaptive_pool", "output_size": [3, 9], "indices": true, "name": "p"})", kBothOutputs},
    {"adaptive_average_pool", {"[5, 7, 9]"}, R"({"type": "adaptive_pool", "method": "average", "output_size": [1, 3]})"},
    {"pool3d", {"[4, 9]"}, R"({"type": "pool3d"})"},
    {"pool3d_masked_max", {"[3, 9]", "[3] bool"}, R"({"type": "pool3d", "inputs": ["a", "b"]})"},
    {"pool3d_masked_average", {"[3, 9]", "[3] bool"}, R"({"type": "pool3d", "method": "average", "inputs": ["a", "b"]})"},
  };
}

std::vector<Row> SamplingRows() {
  return {
    {"sample_gaussian", {"[2, 19]"}, R"({"type": "sample", "distribution": "gaussian"})"},
    {"sample_squashed", {"[19]", "[19]"}, R"({"type": "sample", "distribution": "squashed_gaussian", "inputs": ["a", "b"]})"},
    {"sample_categorical", {"[2, 19]"}, R"({"type": "sample", "distribution": "categorical", "choices": [3, 16]})"},
    {"noise", {"[2, 19]"}, R"({"type": "noise", "distribution": "uniform", "shape": [19], "inputs": [], "name": "u"},
        {"type": "arithmetic", "operation": "multiply", "inputs": ["a", "u"]})"},
  };
}
// clang-format on

void AddFunctionRows(std::vector<Row>& rows) {
  const auto is_among = [](const std::string& name,
                           std::vector<std::string> names) {
    return std::ranges::count(names, name) > 0;
  };
  for (const std::string name : Activation::FunctionNames()) {
    const std::string layer =
        StrFormat(R"({"type": "activation", "function": "%s"})", name);
    if (is_among(name, {"log", "sqrt", "asin", "acos", "tan"})) {
      rows.push_back(
          {name,
           {"[2, 21]"},
           R"({"type": "activation", "function": "sigmoid"},)" + layer});
      continue;
    }
    rows.push_back({name, {"[2, 21]"}, layer});
    if (is_among(name, {"floor", "ceil", "trunc", "round", "sign"})) continue;
    rows.push_back(
        {name + "_fused", {"[7]"}, R"({"type": "dense", "out": 35},)" + layer});
  }
  for (const std::string name : {"add", "subtract", "multiply", "minimum",
                                 "maximum", "less", "less_equal", "equal"}) {
    rows.push_back(
        {"arithmetic_" + name,
         {"[3, 1, 9]", "[2, 1]"},
         StrFormat(
             R"({"type": "arithmetic", "operation": "%s", "inputs": ["a", "b"]})",
             name)});
  }
  // These get a second or first operand that is well above 0.
  for (const std::string name : {"divide", "fmod", "remainder", "power"}) {
    rows.push_back(
        {"arithmetic_" + name,
         {"[3, 9]", "[9]"},
         StrFormat(
             R"({"type": "bound", "inputs": ["b"], "name": "p", "parameters": {"lower": 0.4, "upper": 1.5}},
            {"type": "arithmetic", "operation": "%s", "inputs": %s})",
             name, name == "power" ? R"(["p", "a"])" : R"(["a", "p"])")});
  }
  for (const std::string name :
       {"sum", "mean", "max", "min", "argmax", "argmin"}) {
    for (const int axis : {0, 2}) {
      rows.push_back(
          {absl::StrCat("reduce_", name, axis),
           {"[3, 2, 19]"},
           StrFormat(R"({"type": "reduce", "method": "%s", "axes": %d})", name,
                     axis)});
    }
  }
}

class RandomRows {
 public:
  explicit RandomRows(uint64_t seed) : random_(seed) {}

  Row Next() {
    switch (random_.Below(8)) {
      case 0:
      case 1:
        return Convolution();
      case 2:
        return Pool();
      case 3:
        return Broadcast();
      case 4:
        return Movement();
      case 5:
        return Product();
      case 6:
        return Attention();
      default:
        return Reduction();
    }
  }

 private:
  int64_t UpTo(int64_t most) { return 1 + random_.Below(most); }
  const char* OneOf(std::initializer_list<const char*> names) {
    return names.begin()[random_.Below(std::ssize(names))];
  }
  const char* Flag() { return OneOf({"true", "false"}); }
  Shape Sizes(int64_t count, int64_t least, int64_t most) {
    Shape sizes(count);
    for (int64_t& size : sizes) size = least + random_.Below(most - least + 1);
    return sizes;
  }
  Shape Image(int64_t channels) {
    Shape shape = Sizes(2, 1, 9);
    shape.push_back(channels);
    return shape;
  }
  // The order of a call's arguments is the compiler's choice, so each draw has
  // a statement or a list item of its own.
  std::string WindowOptions() {
    std::string text;
    for (const auto& [name, count, least, most] :
         {std::tuple{"kernel", 2, 1, 4},
          {"stride", 2, 1, 3},
          {"dilation", 2, 1, 2},
          {"padding", 4, 0, 2}}) {
      text += StrFormat(R"(, "%s": %s)", name,
                        ShapeText(Sizes(count, least, most)));
    }
    return text;
  }

  Row Convolution() {
    const bool depthwise = random_.Below(5) == 0;
    const int64_t groups = depthwise               ? UpTo(20)
                           : random_.Below(2) == 0 ? 1
                                                   : UpTo(3);
    const int64_t channels = groups * (depthwise ? 1 : UpTo(5));
    const int64_t filters = groups * (depthwise ? 1 : UpTo(70 / groups));
    const char* bias = Flag();
    return {
        "",
        {ShapeText(Image(channels))},
        StrFormat(
            R"({"type": "convolution", "filters": %d, "groups": %d, "bias": %s%s})",
            filters, groups, bias, WindowOptions())};
  }

  Row Pool() {
    const std::string input = ShapeText(Image(UpTo(20)));
    const char* method = OneOf({"max", "average"});
    if (random_.Below(3) == 0) {
      return {
          "",
          {input},
          StrFormat(
              R"({"type": "adaptive_pool", "method": "%s", "output_size": %s})",
              method, ShapeText(Sizes(2, 1, 7)))};
    }
    const char* flags[] = {Flag(), Flag()};
    return {
        "",
        {input},
        StrFormat(
            R"({"type": "pool", "method": "%s", "ceil_mode": %s, "count_include_pad": %s%s})",
            method, flags[0], flags[1], WindowOptions())};
  }

  std::string Thinned(Shape shape) {
    for (int64_t& size : shape) size = random_.Below(3) == 0 ? 1 : size;
    shape.erase(shape.begin(),
                shape.begin() + random_.Below(std::ssize(shape)));
    return ShapeText(shape);
  }

  Row Broadcast() {
    Shape shape = Sizes(random_.Below(4), 1, 4);
    shape.push_back(UpTo(35));
    return {
        "",
        {Thinned(shape), Thinned(shape)},
        StrFormat(
            R"({"type": "constant", "shape": %s, "trained": true, "name": "k"},
            {"type": "arithmetic", "operation": "multiply", "inputs": ["a", "k"], "name": "p"},
            {"type": "arithmetic", "operation": "subtract", "inputs": ["b", "p"]})",
            Thinned(shape))};
  }

  Row Movement() {
    const Shape shape = Sizes(1 + UpTo(3), 1, 9);
    Shape axes(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    for (int64_t i = 1; i < std::ssize(axes); ++i)
      std::swap(axes[i], axes[random_.Below(i + 1)]);
    const Shape draws = Sizes(4, 0, 1);
    return {"",
            {ShapeText(shape)},
            StrFormat(R"({"type": "transpose", "axes": %s, "name": "t"},
            {"type": "concat", "axis": %d, "inputs": ["t", "t"]},
            {"type": "slice", "axis": %d, "start": %d, "step": %d, "count": %d})",
                      ShapeText(axes), draws[0], draws[0], -draws[1],
                      draws[1] == 0 ? 2 : -2, shape[axes[draws[0]]])};
  }

  Row Product() {
    const Shape n = Sizes(3, 1, 37);
    return {
        "",
        {ShapeText({UpTo(2), n[0], n[1]}), ShapeText({UpTo(2), n[1], n[2]})},
        R"({"type": "matmul", "inputs": ["a", "b"]})"};
  }

  Row Attention() {
    const int64_t heads = UpTo(3);
    const Shape n = Sizes(4, 1, 18);
    return {
        "",
        {ShapeText({heads, n[0], n[1]}), ShapeText({heads, n[2], n[1]}),
         ShapeText({heads, n[2], n[3]}), ShapeText({n[2]}) + " bool"},
        StrFormat(
            R"({"type": "attention", "inputs": ["a", "b", "c", "d"], "causal": %s})",
            Flag())};
  }

  Row Reduction() {
    const Shape shape = {UpTo(3), UpTo(70), 3 + UpTo(17)};
    const char* before =
        OneOf({R"({"type": "layer_norm"})", R"({"type": "batch_norm"})",
               R"({"type": "activation", "function": "log_softmax"})"});
    const char* method = OneOf({"mean", "max", "min"});
    return {"",
            {ShapeText(shape)},
            StrFormat(R"(%s, {"type": "reduce", "method": "%s", "axes": %s})",
                      before, method, OneOf({"1", "2", "[0, 2]", "[1, 2]"}))};
  }

  Random random_;
};

absl::StatusOr<Graph> TryDescribed(const std::string& members) {
  ASSIGN_OR_RETURN(const Checkpoint read,
                   ReadJson(R"({"seed": 1, )" + members + "}"));
  Random random(1);
  const auto shake = [&](std::shared_ptr<const Tensor>& tensor, float center) {
    if (FindNonFinite(tensor->values)) return;
    Tensor shaken = *tensor;
    for (float& value : shaken.values) value += center + random.Uniform(0.2F);
    tensor = std::make_shared<const Tensor>(std::move(shaken));
  };
  std::vector<Node> nodes = read.graph.nodes();
  for (Node& node : nodes) {
    for (Parameter& parameter : node.parameters) {
      const std::vector<float>& values = parameter.tensor->values;
      if (values.front() == values.back()) shake(parameter.tensor, 0.1F);
    }
  }
  std::vector<State> states = read.graph.states();
  for (State& state : states) shake(state.initial, 0);
  return read.graph.WithValues(std::move(nodes), std::move(states));
}

}  // namespace

Graph Described(const std::string& members) {
  return Must(TryDescribed(members));
}

const std::vector<LayerCase>& LayerCases() {
  static const auto* const kCases = [] {
    std::vector<Row> rows = Rows();
    AddFunctionRows(rows);
    std::ranges::copy(SamplingRows(), std::back_inserter(rows));
    auto* cases = new std::vector<LayerCase>;
    for (const Row& row : rows) {
      cases->push_back({row.name,
                        Must(Within(row.name, TryDescribed(Members(row)))),
                        row.name != "convolution_uneven"});
    }
    return cases;
  }();
  return *kCases;
}

std::vector<LayerCase> RandomLayerCases(uint64_t seed, int count) {
  RandomRows rows(seed);
  std::vector<LayerCase> cases;
  while (std::ssize(cases) < count) {
    const std::string members = Members(rows.Next());
    auto graph = TryDescribed(members);
    // A window may not fit its image. Nothing else is refused.
    if (!graph.ok() && members.find("kernel") != std::string::npos) continue;
    cases.push_back({members, Must(Within(members, std::move(graph)))});
  }
  return cases;
}

}  // namespace reflexd
