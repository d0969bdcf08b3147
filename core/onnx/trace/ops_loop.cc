// Loops, and the sequences that they collect results in.

#include <algorithm>

#include "core/graph/loops.h"
#include "core/onnx/trace/node_reader.h"
#include "core/onnx/trace/repeat.h"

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

Ref Whole(Program& p, int64_t number) {
  return p.Reshape(p.List({number}), {});
}

Ref EntryAt(Program& p, Ref x, int64_t axis, int64_t index) {
  return p.Gather(x, Whole(p, index), axis);
}

// The values that a loop's body hands on, and those that it collects.
class Iterations {
 public:
  Iterations(Program& p, NodeReader& node, size_t first_input, size_t carried)
      : p_(p), call_(node) {
    if (carried > static_cast<size_t>(node.output_count())) {
      Refuse("it has fewer outputs than values to carry");
    }
    for (size_t i = 0; i < carried; ++i) {
      carried_.push_back(node.TensorOrSequence(first_input + i));
    }
    collected_.resize(node.output_count() - carried);
  }

  int64_t collected() const { return std::ssize(collected_); }

  // The body takes `before`, the carried values and `after`. It gives `own`
  // results first, which are neither carried nor collected.
  Refs RunBody(Refs before, const Refs& carried, const Refs& after,
               int64_t own) {
    before.insert(before.end(), carried.begin(), carried.end());
    before.insert(before.end(), after.begin(), after.end());
    Refs results = call_.RunGraph("body", before);
    if (std::ssize(results) != own + call_.output_count()) {
      Refuse("its body does not fit its outputs");
    }
    return results;
  }

  // Takes all turns as one loop. Returns false if they are to be unrolled.
  bool TakeAll(int64_t turns, const TraceTurn& trace_turn) {
    const std::optional<Refs> results = Repeat(p_, turns, carried_, trace_turn);
    if (!results) return false;
    const auto rest = results->begin() + std::ssize(carried_);
    carried_.assign(results->begin(), rest);
    stacked_.assign(rest, results->end());
    return true;
  }

  void TakeOne(const TraceTurn& trace_turn) {
    if (count_ == kMaxUnrolledSteps) {
      Refuse(
          "it repeats more than the limit of %d times; that is %d for a loop "
          "with a constant count and no other end, whose shapes and weights "
          "are the same in every turn",
          kMaxUnrolledSteps, kMaxTurns);
    }
    const Refs results = trace_turn(Whole(p_, count_++), carried_);
    auto next = results.begin();
    for (Ref& value : carried_) value = *next++;
    for (Refs& parts : collected_) parts.push_back(*next++);
  }

  Ref Finish(const Ints& axes, const Ints& reversed) {
    Refs outputs = carried_;
    for (size_t i = 0; i < collected_.size(); ++i) {
      if (reversed[i] != 0) std::ranges::reverse(collected_[i]);
      outputs.push_back(stacked_.empty()
                            ? Stack(p_, collected_[i], axes[i])
                            : Restacked(stacked_[i], axes[i], reversed[i]));
    }
    if (outputs.empty()) Refuse("it has no output");
    call_.further_outputs.assign(outputs.begin() + 1, outputs.end());
    return outputs[0];
  }

 private:
  // With its turns along `axis`, instead of the first.
  Ref Restacked(Ref all, int64_t axis, int64_t reversed) {
    const int64_t turns = all->shape[0];
    if (reversed != 0) all = p_.Slice(all, 0, turns - 1, turns, -1);
    Ints order = Iota(all->rank());
    std::rotate(order.begin(), order.begin() + 1,
                order.begin() + 1 + Axis(axis, all->rank()));
    return p_.Transpose(all, order);
  }

  Program& p_;
  NodeReader& call_;
  int64_t count_ = 0;
  Refs carried_;
  std::vector<Refs> collected_;  // Turn by turn.
  Refs stacked_;                 // Or all at once.
};

bool GoesOn(Ref condition) {
  if (!condition->constant() || condition->size() != 1) {
    Refuse("how often it repeats depends on the model's inputs");
  }
  return condition->at(0) != 0;
}

Ref Loop(Program& p, NodeReader& node) {
  node.Ignore({"body"});  // It may not run at all.
  const int64_t trips =
      node.OptionalInput(0) ? node.KnownInt(0) : kMaxTurns + 1;
  Ref going = node.OptionalInput(1);
  if (going == nullptr) going = p.Scalar(1, Type::kBool);
  Iterations loop(p, node, 2, std::max<size_t>(node.input_count(), 2) - 2);
  const TraceTurn trace_turn = [&](Ref turn, const Refs& carried) {
    const Refs results = loop.RunBody({turn, going}, carried, {}, 1);
    if (!turn->constant() && !GoesOn(results[0]))
      Refuse("it ends in its first turn");
    if (turn->constant()) going = results[0];
    return Refs(results.begin() + 1, results.end());
  };
  if (trips < 1 || !GoesOn(going) || !loop.TakeAll(trips, trace_turn)) {
    for (int64_t i = 0; i < trips && GoesOn(going); ++i)
      loop.TakeOne(trace_turn);
  }
  const Ints zeros(loop.collected());
  return loop.Finish(zeros, zeros);
}

Ref Scan(Program& p, NodeReader& node) {
  const int64_t scanned = node.Int("num_scan_inputs");
  const auto inputs = static_cast<int64_t>(node.input_count());
  if (node.opset() < 9 || scanned < 1 || scanned > inputs) {
    Refuse("it needs opset 9 or later, and an input to scan");
  }
  Iterations loop(p, node, 0, inputs - scanned);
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
  const int64_t turns = sources[0]->shape[axes[0]];
  const TraceTurn trace_turn = [&](Ref turn, const Refs& carried) {
    Refs entries;
    for (int64_t i = 0; i < scanned; ++i) {
      entries.push_back(p.Gather(
          sources[i], reversed[i] ? p.Sub(Whole(p, turns - 1), turn) : turn,
          axes[i]));
    }
    return loop.RunBody({}, carried, entries, 0);
  };
  if (!loop.TakeAll(turns, trace_turn)) {
    for (int64_t i = 0; i < turns; ++i) loop.TakeOne(trace_turn);
  }
  return loop.Finish(each("scan_output_axes", loop.collected()),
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
         return Whole(p, std::ssize(c.Sequence(0)));
       }},
      {"SplitToSequence", SplitToSequence},
  });
}

}  // namespace reflexd::onnx_import
