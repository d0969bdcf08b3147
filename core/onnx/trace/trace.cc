#include "core/onnx/trace/trace.h"

#include <algorithm>
#include <bitset>

#include "core/base/text.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

constexpr int kMaxDepth = 32;  // Of functions and branches.
// Of nodes and of the names on them, with functions and loops spelled out.
constexpr size_t kMaxVisits = 1'000'000;
// Further problems are counted as the first of their kind.
constexpr size_t kMaxUnknownOperators = 224;
constexpr size_t kMaxOtherProblems = 32;

struct Traced {
  Ref term = nullptr;  // Null with problems, and for an absent input.
  Ref random = nullptr;
  std::bitset<kMaxUnknownOperators + kMaxOtherProblems> problems;

  static Traced Of(Ref term) { return {term, term->random}; }
  void Inherit(const Traced& other) {
    problems |= other.problems;
    if (random == nullptr) random = other.random;
  }
};

struct Scope {
  const Scope* outer = nullptr;  // A branch sees the names around it.
  int64_t opset = 0;
  int depth = 0;
  Attributes given;  // To the function that this is in.
  Ref taken =
      nullptr;  // In a branch that runs for all rows: whether it counts.
  std::map<std::string, Traced> names;
};

std::string Describe(const OnnxNode& node) {
  const bool named = !node.name.empty() || node.outputs.empty();
  return absl::StrFormat("node %s (%s)",
                         Quote(named ? node.name : node.outputs[0]),
                         Printable(node.op.substr(0, 64)));
}

class Tracer {
 public:
  Tracer(const Model& model, Program& program, const Interceptor& intercept)
      : model_(model), p_(program), intercept_(intercept) {}

  std::vector<TracedOutput> Run(const Refs& inputs) {
    Scope scope{.opset = model_.opset};
    for (size_t i = 0; i < inputs.size(); ++i) {
      scope.names[model_.graph.inputs[i].name] = Traced::Of(inputs[i]);
    }
    std::vector<TracedOutput> outputs;
    for (const Traced& traced : RunBody(model_.graph, scope)) {
      TracedOutput& output =
          outputs.emplace_back(TracedOutput{traced.term, traced.random});
      for (size_t i = 0; i < problems_.size(); ++i) {
        if (traced.problems[i]) output.problems.push_back(problems_[i]);
      }
      if (output.problems.empty() &&
          (traced.term == nullptr || traced.term->op == Op::kSequence)) {
        output.term = nullptr;
        output.problems = {{false, "an output is not a tensor"}};
      }
    }
    return outputs;
  }

 private:
  Traced Failed(const Problem& problem) {
    auto found = std::ranges::find(problems_, problem);
    if (found == problems_.end()) {
      const bool kind = problem.unknown_operator;
      const size_t count =
          std::ranges::count(problems_, kind, &Problem::unknown_operator);
      found =
          count < (kind ? kMaxUnknownOperators : kMaxOtherProblems)
              ? problems_.insert(found, problem)
              : std::ranges::find(problems_, kind, &Problem::unknown_operator);
    }
    Traced traced;
    traced.problems.set(found - problems_.begin());
    return traced;
  }

  Traced Failed(const OnnxNode& node, const std::string& cause) {
    return Failed({false, Describe(node) + ": " + cause});
  }

  static Traced Find(const Scope& scope, const std::string& name) {
    if (name.empty()) return {};
    for (const Scope* in = &scope; in != nullptr; in = in->outer) {
      const auto found = in->names.find(name);
      if (found != in->names.end()) return found->second;
    }
    Refuse(
        "%s is read before anything makes it; the file is damaged, or its "
        "nodes are not in running order",
        Quote(name));
  }

  void Visit(size_t names) {
    visits_ += 1 + names;
    if (visits_ > kMaxVisits) {
      Refuse(
          "with its functions and loops spelled out, the model has more than "
          "the limit of %d nodes and edges",
          kMaxVisits);
    }
  }

  std::vector<Traced> RunBody(const Body& body, Scope& scope) {
    Visit(scope.names.size() + scope.given.size() + body.initializers.size() +
          body.outputs.size());
    if (scope.depth > kMaxDepth) {
      Refuse("functions and branches nest beyond the limit of %d", kMaxDepth);
    }
    for (const auto& [name, tensor] : body.initializers) {
      scope.names[name] = tensor.values
                              ? Traced::Of(p_.Constant(
                                    tensor.type, tensor.shape, tensor.values))
                              : Failed({false, tensor.problem});
    }
    for (const OnnxNode& node : body.nodes) {
      Visit(node.inputs.size() + node.outputs.size() + node.attributes.size());
      const std::vector<Traced> results = RunNode(node, scope);
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i].empty()) continue;
        const Traced result =
            i < results.size()
                ? results[i]
                : Failed(node,
                         absl::StrFormat("output %d is not supported", i));
        if (!scope.names.emplace(node.outputs[i], result).second) {
          Refuse("%s is made twice; the file is damaged",
                 Quote(node.outputs[i]));
        }
      }
    }
    std::vector<Traced> outputs;
    for (const DeclaredPort& port : body.outputs) {
      outputs.push_back(Find(scope, port.name));
    }
    return outputs;
  }

  static Attributes AttributesOf(const OnnxNode& node, const Scope& scope) {
    Attributes attributes;
    for (const auto& [name, attribute] : node.attributes) {
      if (attribute.reference.empty()) {
        attributes[name] = &attribute;
      } else if (scope.given.contains(attribute.reference)) {
        attributes[name] = scope.given.at(attribute.reference);
      }
    }
    return attributes;
  }

  std::vector<Traced> RunNode(const OnnxNode& node, const Scope& scope) {
    std::vector<Traced> inputs;
    Refs terms;
    Traced inherited;
    for (const std::string& name : node.inputs) {
      inherited.Inherit(inputs.emplace_back(Find(scope, name)));
      terms.push_back(inputs.back().term);
    }
    const Attributes attributes = AttributesOf(node, scope);
    if (const auto function = model_.functions.find(node.op);
        function != model_.functions.end()) {
      return RunFunction(function->second, inputs, attributes, scope);
    }
    if (node.op == "If" && inputs.size() == 1) {
      return RunIf(node, inputs[0], attributes, scope);
    }
    const auto lowering = operators_.find(node.op);
    if (lowering == operators_.end()) {
      inherited.Inherit(Failed({true, Quote(node.op)}));
    } else if (inherited.problems.none()) {
      try {
        p_.set_origin(Describe(node));
        const auto lower = [&](Refs operands) {
          KeepUntakenIndexInRange(node, scope, operands);
          NodeReader call(node, scope.opset, operands, attributes,
                          [&](const Body& body, const Refs& arguments) {
                            return RunLoopBody(node, body, arguments, scope,
                                               inherited);
                          });
          Refs outputs = {lowering->second(p_, call)};
          call.Finish();
          if (node.op == "Identity" && scope.depth == 0)
            outputs[0] = OwnParameter(node, outputs[0]);
          outputs.insert(outputs.end(), call.further_outputs.begin(),
                         call.further_outputs.end());
          return outputs;
        };
        std::vector<Traced> results;
        for (const Ref term :
             intercept_
                 ? intercept_(node, terms, {scope.opset, attributes, lower})
                 : lower(terms)) {
          results.push_back(Traced::Of(term));
        }
        return results;
      } catch (const Refusal& refusal) {
        // A problem within a loop's body is the cause, and is told instead.
        if (inherited.problems.none())
          inherited.Inherit(Failed(node, refusal.what()));
      }
    }
    return std::vector(node.outputs.size(), inherited);
  }

  // PyTorch stores parameters that happen to be equal once, and gives the
  // others as an Identity of it. They are not tied, so each gets a term of its
  // own.
  Ref OwnParameter(const OnnxNode& node, Ref x) {
    if (!x->constant() || x->type != Type::kFloat ||
        x->size() <= kSmallConstant || node.outputs.empty() ||
        !model_.graph.initializers.contains(node.inputs[0]))
      return x;
    return p_.Make({Op::kReshape, x->type, x->shape, {x}, node.outputs[0]});
  }

  // Adds the body's problems, if it has any, to `inherited`.
  Refs RunLoopBody(const OnnxNode& node, const Body& body, const Refs& inputs,
                   const Scope& scope, Traced& inherited) {
    inherited.problems.reset();  // Those of an attempt not to unroll it.
    Scope inner{&scope, scope.opset, scope.depth + 1, scope.given, scope.taken};
    for (size_t i = 0; i < inputs.size(); ++i) {
      inner.names[body.inputs[i].name] = Traced::Of(inputs[i]);
    }
    Refs results;
    for (const Traced& result : RunBody(body, inner)) {
      inherited.Inherit(result);
      results.push_back(result.term);
    }
    if (std::ranges::count(results, nullptr) > 0)
      Refuse("its body lacks a result");
    p_.set_origin(Describe(node));
    return results;
  }

  std::vector<Traced> RunFunction(const Function& function,
                                  const std::vector<Traced>& inputs,
                                  const Attributes& attributes,
                                  const Scope& caller) {
    Scope scope{nullptr, function.opset, caller.depth + 1, attributes,
                caller.taken};
    for (const auto& [name, attribute] : function.defaults) {
      scope.given.emplace(name, &attribute);
    }
    for (size_t i = 0; i < function.body.inputs.size(); ++i) {
      scope.names[function.body.inputs[i].name] =
          i < inputs.size() ? inputs[i] : Traced();
    }
    return RunBody(function.body, scope);
  }

  std::vector<Traced> RunIf(const OnnxNode& node, const Traced& condition,
                            const Attributes& attributes, const Scope& scope) {
    const auto branch = [&](const char* name, Ref taken) {
      const auto found = attributes.find(name);
      if (found == attributes.end() || !found->second->graph ||
          found->second->graph->outputs.size() != node.outputs.size()) {
        Refuse("%s has no %s that fits it", Describe(node), name);
      }
      Scope inner{&scope, scope.opset, scope.depth + 1, scope.given, taken};
      return RunBody(*found->second->graph, inner);
    };
    const Ref test = condition.term;
    if (test != nullptr && test->constant() && test->size() == 1) {
      return branch(test->at(0) != 0 ? "then_branch" : "else_branch",
                    scope.taken);
    }
    // A branch may be wrong in the turns that do not take it.
    if (test != nullptr && test->turn != nullptr && !test->fed &&
        TurnsOf(test->turn) <= kMaxUnrolledSteps)
      Refuse("%s chooses by the turn", Describe(node));
    // Both run, and each row takes its own.
    std::vector<Traced> results =
        branch("then_branch", Taken(test, true, scope));
    const std::vector<Traced> others =
        branch("else_branch", Taken(test, false, scope));
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = Choose(node, condition, results[i], others[i]);
    }
    return results;
  }

  // Whether a row is in the branch for `when`. Choose refuses any other `test`.
  Ref Taken(Ref test, bool when, const Scope& scope) {
    if (test == nullptr || test->op == Op::kSequence || test->size() != 1)
      return scope.taken;
    const Ref is_true = p_.Cast(p_.Reshape(test, {}), Type::kBool);
    const Ref own = when ? is_true : p_.Not(is_true);
    return scope.taken == nullptr
               ? own
               : p_.Select(scope.taken, own, p_.Scalar(0, Type::kBool));
  }

  // An index out of range fails its row, and an If may be there to avoid one.
  void KeepUntakenIndexInRange(const OnnxNode& node, const Scope& scope,
                               Refs& operands) {
    if (scope.taken == nullptr || !node.op.starts_with("Gather") ||
        operands.size() != 2)
      return;
    const Ref index = operands[1];
    if (index == nullptr || index->constant() || index->op == Op::kSequence)
      return;
    operands[1] = p_.Select(scope.taken, index, p_.Scalar(0, index->type));
  }

  Traced Choose(const OnnxNode& node, const Traced& condition, const Traced& a,
                const Traced& b) {
    Traced inherited;
    for (const Traced* part : {&condition, &a, &b}) inherited.Inherit(*part);
    if (inherited.problems.any()) return inherited;
    const auto tensor = [](Ref x) { return x && x->op != Op::kSequence; };
    if (!tensor(condition.term) || condition.term->size() != 1 ||
        !tensor(a.term) || !tensor(b.term) || a.term->shape != b.term->shape) {
      return Failed(node, "its result's shape depends on the model's inputs");
    }
    return Traced::Of(
        p_.Select(p_.Reshape(condition.term, {}), a.term, b.term));
  }

  const Model& model_;
  Program& p_;
  const Interceptor& intercept_;
  const Operators& operators_ = AllOperators();
  std::vector<Problem> problems_;
  size_t visits_ = 0;
};

bool IsComplete(const std::vector<TracedOutput>& outputs) {
  return std::ranges::all_of(outputs, &TracedOutput::term);
}

}  // namespace

std::vector<TracedOutput> Trace(const Model& model, const Refs& inputs,
                                Program& program,
                                const Interceptor& intercept) {
  const auto trace = [&] {
    return Tracer(model, program, intercept).Run(inputs);
  };
  std::vector<TracedOutput> outputs = trace();
  LoopTracing& loops = program.loops();
  if (IsComplete(outputs) || !loops.hide_constants || loops.unroll)
    return outputs;
  // A later node may need a loop's result at load, as a shape.
  loops.unroll = true;
  try {
    std::vector<TracedOutput> unrolled = trace();
    if (IsComplete(unrolled)) return unrolled;
  } catch (const Refusal&) {
    // It is too large to unroll, so the first trace says what is wrong.
  }
  loops.unroll = false;
  return outputs;
}

}  // namespace reflexd::onnx_import
