#include "core/onnx/emit/emit.h"

#include <algorithm>

namespace reflexd::onnx_import {
namespace {

double Real(int64_t number) { return static_cast<double>(number); }

// The axes of a term and of its inputs, as the layer will see them.
struct Frame {
  Ints order;  // In memory.
  Ints kept;   // The same, without those that are one everywhere.

  Shape ShapeOf(Ref x) const {
    if (kept.empty()) return {1};
    return Take(WithRank(x->shape, std::ssize(order)), kept);
  }
  Layout LayoutFor(Ref x) const {
    return LayoutOf(WithRank(x->shape, std::ssize(order)), order);
  }
  double Position(int64_t axis) const {
    return Real(std::ranges::find(kept, axis) - kept.begin());
  }
};

// From the inputs of a kStandardize.
Options EpsilonOptions(const Refs& in) {
  if (in.size() == 3) return {{"folded_epsilon", true}};
  Options options = {{"epsilon", double{in[3]->at(0)}},
                     {"variance_epsilon", double{in[4]->at(0)}}};
  const std::vector<float>& floors = in[5]->values->floats;
  if (floors != std::vector<float>{0}) {
    options["min_divisor"] = std::vector<double>(floors.begin(), floors.end());
  }
  return options;
}

class Emitter {
 public:
  Emitter(Program& program, LayerBuilder& layer_builder,
          const std::map<Ref, std::string>& input_names, bool always_draws)
      : p_(program),
        w_(layer_builder),
        input_names_(input_names),
        always_draws_(always_draws) {}

  void EmitAll(const Refs& terms) {
    for (const Ref term : terms) {
      if (term->op == Op::kDense) ++dense_uses_[term->inputs[1]];
    }
    for (const Ref term : terms) {
      // A body waits for its loop's end, by which the first values are there.
      term->turn == nullptr ? Emit(term) : bodies_[term->turn].push_back(term);
    }
  }

 private:
  void Emit(Ref term) {
    w_.set_origin(term->origin);
    switch (term->op) {
      case Op::kInput:
      case Op::kConstant:
        if (term->size() == 0) {
          Refuse("%s is empty, and a port or a layer needs at least one value",
                 term->origin.empty() ? "a tensor" : term->origin);
        }
        return;
      case Op::kRandom:
        return Noise(term);
      case Op::kSample:
        return Sample(term);
      case Op::kTurn:
        return;
      case Op::kCarried:
        return PlaceOutput(term, 1 + term->numbers[0]);
      case Op::kLoop:
        return Loop(term);
      case Op::kLoopResult:
        return PlaceOutput(term, term->numbers[0]);
      case Op::kSequence:
        Refuse("%s cannot be served", term->origin);
      case Op::kCast:
      case Op::kCarry:
      case Op::kReshape:
        return InPlace(term, [](ValueId x) { return x; });
      case Op::kTranspose:
        return Transpose(term);
      case Op::kSlice:
      case Op::kConcat:
      case Op::kExpand:
      case Op::kPad:
      case Op::kGather:
      case Op::kReduce:
        return AlongAxes(term);
      case Op::kUnary:
        return InPlace(term, [&](ValueId x) { return Activation(term, x); });
      case Op::kBinary:
      case Op::kSelect:
        return Elementwise(term);
      case Op::kSoftmax:
      case Op::kBatchNorm:
      case Op::kStandardize:
      case Op::kLayerNorm:
        return OverFeatures(term);
      case Op::kBound:
        return Bound(term);
      case Op::kDense:
        return Dense(term);
      case Op::kMatMul:
        return MatMul(term);
      case Op::kConvolution:
      case Op::kPool:
        return Windowed(term);
      case Op::kAttention:
        return Attention(term);
      case Op::kGru:
      case Op::kLstm:
        return Cell(term);
      case Op::kLstmCell:
        return InPlace(term, [](ValueId h) { return h + 1; });
      case Op::kRangeCheck:
        return InPlace(term, [&](ValueId x) {
          const Options range = {{"lowest", Real(term->numbers[0])},
                                 {"highest", Real(term->numbers[1])}};
          return w_.Add("range_check", range, {x});
        });
    }
  }

  ValueId RowMajorValue(Ref x, const Shape& shape) {
    return w_.Get(x, RowMajor(x->size()), shape);
  }
  // A layer with a last axis cannot take a port of shape [].
  ValueId AnyShape(Ref x, const Layout& layout) {
    return x->size() == 1 ? w_.GetRows(x, layout, 1) : w_.Get(x, layout);
  }

  template <typename Layer>
  void InPlace(Ref term, const Layer& layer) {
    const Ref x = term->inputs[0];
    const Layout layout = w_.LayoutNow(x);
    w_.Place(term, layer(w_.Get(x, layout)), layout);
  }

  ValueId Activation(Ref term, ValueId x) {
    Options options = {{"function", term->function}};
    if (term->function == "elu" || term->function == "leaky_relu") {
      options["alpha"] = double{term->alpha};
    }
    if (w_.builder().shape(x).empty()) x = AnyShape(term->inputs[0], {});
    return w_.Add("activation", options, {x});
  }

  void Noise(Ref term) {
    const bool normal = DistributionOf(term) == Distribution::kNormal;
    const Options options = {
        {"distribution", std::string(normal ? "normal" : "uniform")},
        {"shape", AsOption({term->size()})},
        {"always", always_draws_}};
    std::vector<ValueId> turn;
    if (term->turn != nullptr) turn.push_back(loop_layers_.at(term->turn));
    // The first has a fixed name, so that an exporter can know its numbers.
    w_.Place(term, w_.Add("noise", options, std::move(turn), {}, "noise"),
             RowMajor(term->size()));
  }

  void Sample(Ref term) {
    Options options = {{"distribution", term->function}};
    if (!term->axes.empty()) options["choices"] = AsOption(term->axes);
    std::vector<ValueId> values;
    LayerBuilder::Parameters parameters;
    for (const Ref x : term->inputs) {
      if (x->constant() && !values.empty()) {
        parameters["log_stddev"] = x;
      } else {
        values.push_back(RowMajorValue(x, x->shape));
      }
    }
    w_.Place(term, w_.Add("sample", options, values, parameters, "sample"),
             RowMajor(term->size()));
  }

  void Loop(Ref end) {
    const auto flat = [&](auto from, auto to, std::vector<ValueId> values) {
      for (; from != to; ++from)
        values.push_back(RowMajorValue(*from, {(*from)->size()}));
      return values;
    };
    const Ref turn = end->inputs[0];
    const auto next = end->inputs.begin() + 1 + end->numbers[0];
    const ValueId start = w_.Add("loop", {{"turns", Real(TurnsOf(turn))}},
                                 flat(end->inputs.begin() + 1, next, {}));
    loop_layers_[turn] = start;
    w_.Place(turn, start, RowMajor(1));
    for (const Ref term : bodies_.at(turn)) Emit(term);
    loop_layers_[end] =
        w_.Add("loop_end", {}, flat(next, end->inputs.end(), {start}));
  }

  // `term` is that output of the layer at one end of a loop.
  void PlaceOutput(Ref term, int64_t index) {
    w_.Place(term, loop_layers_.at(term->inputs[0]) + static_cast<int>(index),
             RowMajor(term->size()));
  }

  void Transpose(Ref term) {
    const Ref x = term->inputs[0];
    Ints order = w_.OrderNow(x);
    const ValueId value = w_.Get(x, LayoutOf(x->shape, order));
    for (int64_t& axis : order) {
      axis = std::ranges::find(term->axes, axis) - term->axes.begin();
    }
    w_.Place(term, value, LayoutOf(term->shape, order));
  }

  // The operand whose layout the others follow: the largest, and among those
  // one that has left the file's order, as a convolution's result has.
  Ref Leader(const Refs& operands) const {
    return std::ranges::max(operands, {}, [&](Ref x) {
      return std::tuple(!x->constant(), x->size(), w_.LayoutNow(x).size() > 1,
                        x->id);
    });
  }

  Frame FrameOf(Ref term, const Refs& operands) const {
    const Ref leader = Leader(operands);
    Frame frame{
        OrderOf(w_.LayoutNow(leader), WithRank(leader->shape, term->rank()))
            .value_or(Iota(term->rank()))};
    for (const int64_t axis : frame.order) {
      const auto is_long = [&](Ref x) {
        return WithRank(x->shape, term->rank())[axis] != 1;
      };
      if (is_long(term) || std::ranges::any_of(operands, is_long) ||
          Contains(term->axes, axis)) {
        frame.kept.push_back(axis);
      }
    }
    return frame;
  }

  std::vector<ValueId> Values(const Frame& frame, const Refs& operands) {
    std::vector<ValueId> values;
    for (const Ref x : operands) {
      values.push_back(w_.Get(x, frame.LayoutFor(x), frame.ShapeOf(x)));
    }
    return values;
  }

  ValueId AxisLayer(Ref term, const Frame& frame, std::vector<ValueId> inputs) {
    const Ref x = term->inputs[0];
    std::vector<double> axes;
    for (const int64_t axis : term->axes) axes.push_back(frame.Position(axis));
    std::ranges::sort(axes);
    switch (term->op) {
      case Op::kSlice:
        return w_.Add("slice",
                      {{"axis", axes[0]},
                       {"start", Real(term->numbers[0])},
                       {"count", Real(term->shape[term->axes[0]])},
                       {"step", Real(term->numbers[1])}},
                      inputs);
      case Op::kConcat:
        return w_.Add("concat", {{"axis", axes[0]}}, inputs);
      case Op::kExpand:
        return w_.Add("expand", {{"shape", AsOption(frame.ShapeOf(term))}},
                      inputs);
      case Op::kGather:
        inputs.push_back(
            RowMajorValue(term->inputs[1], term->inputs[1]->shape));
        return w_.Add("gather", {{"axis", axes[0]}}, inputs);
      case Op::kReduce:
        return w_.Add(
            "reduce",
            {{"method", term->function}, {"axes", axes}, {"keep_axes", true}},
            inputs);
      default: {
        Ints after = term->shape;
        for (int64_t axis = 0; axis < term->rank(); ++axis) {
          after[axis] -= x->shape[axis] + term->numbers[axis];
        }
        return w_.Add("pad",
                      {{"before", AsOption(Take(term->numbers, frame.kept))},
                       {"after", AsOption(Take(after, frame.kept))},
                       {"value", double{term->inputs[1]->at(0)}}},
                      inputs);
      }
    }
  }

  void AlongAxes(Ref term) {
    const Refs operands =
        term->op == Op::kConcat ? term->inputs : Refs{term->inputs[0]};
    const Frame frame = FrameOf(term, operands);
    w_.Place(term, AxisLayer(term, frame, Values(frame, operands)),
             frame.LayoutFor(term));
  }

  void Elementwise(Ref term) {
    const Refs& operands = term->inputs;
    const auto whole = [&](Ref x) { return x->size() == term->size(); };
    const Ref leader = Leader(operands);
    std::vector<ValueId> values;
    Layout layout;
    if (whole(leader) && !leader->constant() &&
        std::ranges::all_of(
            operands, [&](Ref x) { return whole(x) || x->size() == 1; })) {
      // With no reshape after the leader, the planner can fuse the two.
      layout = w_.LayoutNow(leader);
      const Shape shape = w_.builder().shape(AnyShape(leader, layout));
      for (const Ref x : operands) {
        values.push_back(whole(x) ? w_.Get(x, layout, shape)
                                  : w_.Get(x, {}, {1}));
      }
    } else {
      const Frame frame = FrameOf(term, operands);
      layout = frame.LayoutFor(term);
      values = Values(frame, operands);
    }
    const bool sum =
        term->function == "add" && std::ranges::all_of(operands, whole);
    w_.Place(
        term,
        term->op == Op::kSelect ? w_.Add("select", {}, values)
        : sum                   ? w_.Add("add", {}, values)
              : w_.Add("arithmetic", {{"operation", term->function}}, values),
        layout);
  }

  // The layout of `x` with `axes` innermost, and its value with them as one.
  std::pair<Layout, ValueId> FeaturesLast(Ref x, const Ints& axes) {
    Ints order = w_.OrderNow(x);
    std::erase_if(order, [&](int64_t axis) { return Contains(axes, axis); });
    order.insert(order.end(), axes.begin(), axes.end());
    const Layout layout = LayoutOf(x->shape, order);
    return {layout, w_.GetRows(x, layout, ElementCount(Take(x->shape, axes)))};
  }

  // "<input>/standardize", if it reads one input.
  std::string NormalizerName(Ref x) const {
    std::string name;
    for (const Ref term : Reachable({x})) {
      if (term->op != Op::kInput) continue;
      if (!name.empty()) return "";
      name = input_names_.at(term) + "/standardize";
    }
    return name;
  }

  ValueId FeatureLayer(Ref term, ValueId x) {
    const Refs& in = term->inputs;
    const double epsilon = term->alpha;
    switch (term->op) {
      case Op::kSoftmax:
        return Activation(term, x);
      case Op::kStandardize:
        return w_.Add("standardize", EpsilonOptions(in), {x},
                      {{"mean", in[1]}, {"precision", in[2]}},
                      NormalizerName(in[0]));
      case Op::kBatchNorm:
        return w_.Add("batch_norm", {{"epsilon", epsilon}}, {x},
                      {{"gamma", in[1]},
                       {"beta", in[2]},
                       {"running_mean", in[3]},
                       {"running_var", in[4]}});
      default: {
        LayerBuilder::Parameters affine;
        if (in.size() > 1) affine = {{"gamma", in[1]}, {"beta", in[2]}};
        return w_.Add("layer_norm",
                      {{"epsilon", epsilon}, {"affine", in.size() > 1}}, {x},
                      affine);
      }
    }
  }

  void OverFeatures(Ref term) {
    const auto [layout, x] = FeaturesLast(
        term->inputs[0], term->op == Op::kBatchNorm ? Ints{1} : term->axes);
    w_.Place(term, FeatureLayer(term, x), layout);
  }

  void Bound(Ref term) {
    const Refs& in = term->inputs;
    const bool uniform = in[1]->size() == 1 && in[2]->size() == 1;
    const auto [layout, x] =
        uniform ? std::pair(w_.LayoutNow(in[0]),
                            AnyShape(in[0], w_.LayoutNow(in[0])))
                : FeaturesLast(in[0], {term->rank() - 1});
    const Shape features = {w_.builder().shape(x).back()};
    w_.Place(term,
             w_.Add("bound", {}, {x},
                    {{"lower", p_.Expand(in[1], features)},
                     {"upper", p_.Expand(in[2], features)}}),
             layout);
  }

  // The weights' columns follow the input's order, such as a flattened image's.
  void Dense(Ref term) {
    const Ref x = term->inputs[0];
    const Ref weights = term->inputs[1];
    const int64_t out = weights->shape[0];
    const int64_t columns = weights->shape[1];
    Layout layout = w_.LayoutNow(x);
    const std::optional<RowsAndColumns> now = SplitRows(layout, columns);
    // Tied layers need one order between them.
    if (!now ||
        (dense_uses_[weights] > 1 && Tidy(now->columns) != RowMajor(columns)))
      layout = RowMajor(x->size());
    RowsAndColumns split = *SplitRows(layout, columns);
    split.columns.insert(split.columns.begin(), {out, columns});
    LayerBuilder::Parameters parameters = {
        {"weights", w_.Arranged(weights, Tidy(split.columns), weights->shape)}};
    const bool bias = term->inputs.size() > 2;
    if (bias) parameters["bias"] = term->inputs[2];
    for (Run& run : split.rows) run.stride *= out;
    split.rows.push_back({out, 1});
    w_.Place(term,
             w_.Add("combination", {{"out", Real(out)}, {"bias", bias}},
                    {w_.GetRows(x, layout, columns)}, parameters),
             Tidy(split.rows));
  }

  void MatMul(Ref term) {
    Frame frame{Iota(term->rank())};
    for (const int64_t axis : frame.order) {
      if (term->shape[axis] != 1 || axis >= term->rank() - 2) {
        frame.kept.push_back(axis);
      }
    }
    w_.Place(term, w_.Add("matmul", {}, Values(frame, term->inputs)),
             RowMajor(term->size()));
  }

  ValueId WindowLayer(Ref term, const Ints& channels_last, ValueId image) {
    const Window& window = term->window;
    Ints padding;
    for (size_t axis = 0; axis < window.kernel.size(); ++axis) {
      padding.insert(padding.end(), {window.before[axis], window.after[axis]});
    }
    Options options = {{"kernel", AsOption(window.kernel)},
                       {"stride", AsOption(window.stride)},
                       {"dilation", AsOption(window.dilation)},
                       {"padding", AsOption(padding)}};
    if (term->op == Op::kPool) {
      options["method"] = term->function;
      options["ceil_mode"] = window.ceil_mode;
      if (term->function == "average") {
        options["count_include_pad"] = window.count_padding;
      }
      return w_.Add("pool", options, {image});
    }
    const Refs& in = term->inputs;
    LayerBuilder::Parameters parameters = {
        {"weights", p_.Transpose(in[1], channels_last)}};
    if (in.size() > 2) parameters["bias"] = in[2];
    options["filters"] = Real(term->shape[1]);
    options["groups"] = Real(in[0]->shape[1] / in[1]->shape[1]);
    options["bias"] = in.size() > 2;
    return w_.Add("convolution", options, {image}, parameters);
  }

  // The layers take one image. Several, such as a row's cameras, take turns.
  void Windowed(Ref term) {
    const Ref x = term->inputs[0];
    const Ints order = x->rank() == 4 ? Ints{0, 2, 3, 1} : Ints{0, 2, 1};
    Shape stacked = Take(x->shape, {order.begin() + 1, order.end()});
    const int64_t height = stacked[0];
    const int64_t images = x->shape[0];
    stacked[0] *= images;
    const ValueId all = w_.Get(x, LayoutOf(x->shape, order), stacked);
    std::vector<ValueId> results;
    for (int64_t i = 0; i < images; ++i) {
      const Options cut = {
          {"axis", 0.0}, {"start", Real(i * height)}, {"count", Real(height)}};
      results.push_back(WindowLayer(
          term, order, images == 1 ? all : w_.Add("slice", cut, {all})));
    }
    w_.Place(
        term,
        images == 1 ? results[0] : w_.Add("concat", {{"axis", 0.0}}, results),
        LayoutOf(term->shape, order));
  }

  void Attention(Ref term) {
    std::vector<ValueId> values;
    for (const Ref x : term->inputs)
      values.push_back(RowMajorValue(x, x->shape));
    const Options options = {{"causal", term->numbers[0] != 0},
                             {"scale", double{term->alpha}}};
    w_.Place(term, w_.Add("attention", options, values),
             RowMajor(term->size()));
  }

  void Cell(Ref term) {
    const auto weights = term->inputs.end() - 4;
    std::vector<ValueId> values;
    for (auto x = term->inputs.begin(); x != weights; ++x) {
      values.push_back(RowMajorValue(*x, (*x)->shape));
    }
    w_.Place(term,
             w_.Add(term->op == Op::kGru ? "gru" : "lstm",
                    {{"hidden", Real(term->size())}}, values,
                    {{"weights_input", weights[0]},
                     {"weights_hidden", weights[1]},
                     {"bias_input", weights[2]},
                     {"bias_hidden", weights[3]}}),
             RowMajor(term->size()));
  }

  Program& p_;
  LayerBuilder& w_;
  const std::map<Ref, std::string>& input_names_;
  const bool always_draws_;
  std::map<Ref, int> dense_uses_;       // Of weights.
  std::map<Ref, Refs> bodies_;          // By their kTurn.
  std::map<Ref, ValueId> loop_layers_;  // Of each kTurn and kLoop.
};

}  // namespace

void Emit(Program& program, LayerBuilder& layer_builder, const Refs& outputs,
          const std::map<Ref, std::string>& input_names, bool always_draws) {
  Emitter(program, layer_builder, input_names, always_draws)
      .EmitAll(Reachable(outputs));
}

}  // namespace reflexd::onnx_import
