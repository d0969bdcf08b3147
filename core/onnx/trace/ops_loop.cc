// Loops, which are unrolled, and the sequences that they collect results in.

#include <algorithm>

#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

Ref SequenceOf(Program& p, Refs items) {
  return p.Make({.op = Op::kSequence, .inputs = std::move(items)});
}

// Joins `parts` along a new axis.
Ref Stack(Program& p, Refs parts, int64_t axis) {
  if (parts.empty()) Refuse("it collects nothing");
  for (Ref& part : parts) {
    if (part->op == Op::kSequence) Refuse("it collects sequences");
    Shape shape = part->shape;
    shape.insert(shape.begin() + Axis(axis, part->rank() + 1), 1);
    part = p.Reshape(part, shape);
  }
  return p.Concat(parts, Axis(axis, parts[0]->rank()));
}

Ref EntryAt(Program& p, Ref x, int64_t axis, int64_t index) {
  return p.Gather(x, p.Reshape(p.List({index}), {}), axis);
}

// The values that a loop's body hands on, and those that it collects.
class Iterations {
 public:
  Iterations(NodeReader& node, size_t first_input, size_t carried)
      : call_(node) {
    if (carried > static_cast<size_t>(node.output_count())) {
      Refuse("it has fewer outputs than values to carry");
    }
    for (size_t i = 0; i < carried; ++i) {
      carried_.push_back(node.TensorOrSequence(first_input + i));
    }
    collected_.resize(node.output_count() - carried);
  }

  int64_t collected() const { return std::ssize(collected_); }

  // The body takes `before`, the carried values and `after`. Returns its first
  // `own` results, which are neither carried nor collected.
  Refs RunBody(Refs before, const Refs& after, int64_t own) {
    if (++count_ > kMaxUnrolledSteps) {
      Refuse("it repeats more than the limit of %d times", kMaxUnrolledSteps);
    }
    before.insert(before.end(), carried_.begin(), carried_.end());
    before.insert(before.end(), after.begin(), after.end());
    const Refs results = call_.RunGraph("body", before);
    if (std::ssize(results) != own + call_.output_count()) {
      Refuse("its body does not fit its outputs");
    }
    auto next = results.begin() + own;
    for (Ref& value : carried_) value = *next++;
    for (Refs& parts : collected_) parts.push_back(*next++);
    return {results.begin(), results.begin() + own};
  }

  Ref Finish(Program& p, const Ints& axes, const Ints& reversed) {
    Refs outputs = carried_;
    for (size_t i = 0; i < collected_.size(); ++i) {
      if (reversed[i] != 0) std::ranges::reverse(collected_[i]);
      outputs.push_back(Stack(p, collected_[i], axes[i]));
    }
    if (outputs.empty()) Refuse("it has no output");
    call_.further_outputs.assign(outputs.begin() + 1, outputs.end());
    return outputs[0];
  }

 private:
  NodeReader& call_;
  int64_t count_ = 0;
  Refs carried_;
  std::vector<Refs> collected_;
};

Ref Loop(Program& p, NodeReader& node) {
  node.Ignore({"body"});  // It may not run at all.
  const int64_t trips =
      node.OptionalInput(0) ? node.KnownInt(0) : kMaxUnrolledSteps + 1;
  Ref going = node.OptionalInput(1);
  if (going == nullptr) going = p.Scalar(1, Type::kBool);
  Iterations loop(node, 2, std::max<size_t>(node.input_count(), 2) - 2);
  for (int64_t i = 0; i < trips; ++i) {
    if (!going->constant() || going->size() != 1) {
      Refuse("how often it repeats depends on the model's inputs");
    }
    if (going->at(0) == 0) break;
    going = loop.RunBody({p.Reshape(p.List({i}), {}), going}, {}, 1)[0];
  }
  const Ints zeros(loop.collected());
  return loop.Finish(p, zeros, zeros);
}

Ref Scan(Program& p, NodeReader& node) {
  const int64_t scanned = node.Int("num_scan_inputs");
  const auto inputs = static_cast<int64_t>(node.input_count());
  if (node.opset() < 9 || scanned < 1 || scanned > inputs) {
    Refuse("it needs opset 9 or later, and an input to scan");
  }
  Iterations loop(node, 0, inputs - scanned);
  const auto each = [&](const char* name, int64_t count) {
    const Ints list = node.List(name, Ints(count));
    if (std::ssize(list) != count) {
      Refuse("attribute '%s' must be %d integers", name, count);
    }
    return list;
  };
  Ints axes = each("scan_input_axes", scanned);
  const Ints reversed = each("scan_input_directions", scanned);
  Refs sources;
  for (int64_t& axis : axes) {
    sources.push_back(node.Input(inputs - scanned + sources.size()));
    axis = Axis(axis, sources.back()->rank());
    if (sources.back()->shape[axis] != sources[0]->shape[axes[0]]) {
      Refuse("the inputs that it scans differ in length");
    }
  }
  for (int64_t step = 0; step < sources[0]->shape[axes[0]]; ++step) {
    Refs entries;
    for (int64_t i = 0; i < scanned; ++i) {
      entries.push_back(
          EntryAt(p, sources[i], axes[i], reversed[i] ? -1 - step : step));
    }
    loop.RunBody({}, entries, 0);
  }
  return loop.Finish(p, each("scan_output_axes", loop.collected()),
                     each("scan_output_directions", loop.collected()));
}

Ref SplitToSequence(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t axis = Axis(node.Int("axis", 0), x->rank());
  const bool keeps_axis = node.Int("keepdims", 1) != 0;
  const Ref split = node.OptionalInput(1);
  Refs parts =
      Cut(p, x, axis,
          split != nullptr && split->rank() > 0
              ? node.KnownInts(1)
              : EvenSizes(x->shape[axis], split ? node.KnownInt(1) : 1));
  if (split == nullptr && !keeps_axis) {
    for (Ref& part : parts) part = EntryAt(p, part, axis, 0);
  }
  return SequenceOf(p, parts);
}

Ref ConcatFromSequence(Program& p, NodeReader& node) {
  const Refs& parts = node.Sequence(0);
  const int64_t axis = node.Int("axis");
  if (node.Int("new_axis", 0) != 0 || parts.empty()) {
    return Stack(p, parts, axis);
  }
  return p.Concat(parts, Axis(axis, parts[0]->rank()));
}

Ref SequenceInsert(Program& p, NodeReader& node) {
  Refs items = node.Sequence(0);
  const int64_t count = std::ssize(items);
  const int64_t place = node.OptionalInput(2) ? node.KnownInt(2) : count;
  items.insert(items.begin() + (place == count ? count : Axis(place, count)),
               node.Input(1));
  return SequenceOf(p, items);
}

}  // namespace

void AddLoopOperators(Operators& operators) {
  operators.insert({
      {"ConcatFromSequence", ConcatFromSequence},
      {"Loop", Loop},
      {"Scan", Scan},
      {"SequenceAt",
       [](Program&, NodeReader& c) {
         const Refs& items = c.Sequence(0);
         return items[Axis(c.KnownInt(1), std::ssize(items))];
       }},
      {"SequenceConstruct",
       [](Program& p, NodeReader& c) { return SequenceOf(p, c.AllInputs()); }},
      {"SequenceEmpty",
       [](Program& p, NodeReader& c) {
         c.Ignore({"dtype"});
         return SequenceOf(p, {});
       }},
      {"SequenceInsert", SequenceInsert},
      {"SequenceLength",
       [](Program& p, NodeReader& c) {
         return p.Reshape(p.List({std::ssize(c.Sequence(0))}), {});
       }},
      {"SplitToSequence", SplitToSequence},
  });
}

}  // namespace reflexd::onnx_import
