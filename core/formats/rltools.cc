#include "core/formats/rltools.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/replay.h"
#include "core/formats/rltools_layers.h"
#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/layers/gru.h"

namespace reflexd {
namespace {

// With more GRUs than this, all are taken to be of one kind.
constexpr size_t kMaxMixedGrus = 6;
// A misfit that is only rounding: no other guess is worth trying.
constexpr double kPerfectFit = 0.02;
// To replace a guess that fits, a less plain one must be this many times
// better.
constexpr double kDecisiveFactor = 2;
constexpr size_t kMaxMetadataBytes = size_t{1} << 20;
constexpr size_t kMaxLogStds = 4096;

// What the file does not record.
struct Guess {
  std::vector<bool> fast_tanh;  // For each GRU.
  bool td3_head = false;
};

struct Actor {
  RltoolsChain chain;
  std::vector<Shape> input_shapes;
  std::map<std::string, std::string> metadata;
  std::optional<Example> example;
};

absl::Status CheckIsRltools(const Group& root, Format format) {
  if (root.children.contains("actor")) return absl::OkStatus();
  if (root.attributes.contains("keras_version") ||
      root.children.contains("model_weights") ||
      root.children.contains("vars")) {
    return Invalid(
        "it is a Keras file, not an RLtools checkpoint; write a JSON model "
        "description that holds its weights");
  }
  return Invalid(
      "it is %s file but not an RLtools checkpoint: it has no 'actor' group at "
      "its top%s",
      format == Format::kRltoolsTar ? "a tar" : "an HDF5",
      root.children.empty()
          ? ""
          : absl::StrCat(", where it has ", Quote(*root.children.begin())));
}

// `side` is "input" or "output".
absl::StatusOr<Tensor> ReadExampleSide(Tree& tree, const Group& example,
                                       const std::string& side, size_t index) {
  const bool numbered = example.children.contains(side + "s");  // Since 2026.
  if (numbered)
    return tree.ReadDataset(absl::StrCat("/example/", side, "s/", index));
  return tree.ReadDataset(absl::StrCat("/example/", side));
}

// Makes `tensor` [T, B, ...], where the last `rank` axes are one row.
void ShapeAsSequences(Tensor& tensor, int64_t rank) {
  const int64_t leading = std::max<int64_t>(std::ssize(tensor.shape) - rank, 0);
  const int64_t steps = leading > 1 ? tensor.shape[0] : 1;
  Shape shape(tensor.shape.begin() + leading, tensor.shape.end());
  const int64_t rows = std::ssize(tensor.values) / steps / ElementCount(shape);
  shape.insert(shape.begin(), {steps, rows});
  tensor.shape = std::move(shape);
}

absl::StatusOr<Shape> ShapeOfInput(Actor& actor, size_t index) {
  using enum RltoolsInput::Form;
  const RltoolsInput& input = actor.chain.inputs[index];
  if (actor.example) {
    ShapeAsSequences(actor.example->inputs[index],
                     input.form == kImage ? 3 : 1);
  }
  if (input.form != kImage && input.form != kAgents) {
    if (input.features > 0) return Shape{input.features};
    return Invalid("'/actor' does not start with a layer that has weights");
  }
  if (!actor.example) {
    return Invalid(
        "only its example records %s, and it has none; save it with one",
        input.form == kImage ? "an image's size" : "the number of agents");
  }
  const Shape& shape = actor.example->inputs[index].shape;
  return Shape(shape.begin() + 2, shape.end());
}

absl::StatusOr<Actor> ReadActor(Tree& tree, Format format) {
  ASSIGN_OR_RETURN(const Group root, tree.ReadGroup(""));
  RETURN_IF_ERROR(CheckIsRltools(root, format));
  Actor actor;
  ASSIGN_OR_RETURN(actor.chain, ReadRltoolsChain(tree));
  ASSIGN_OR_RETURN(Group group, tree.ReadGroup("/actor"));
  for (const char* key :
       {"checkpoint_name", "meta", kInputNamesKey, kOutputNamesKey}) {
    auto attribute = group.attributes.extract(key);
    if (!attribute) continue;
    if (attribute.mapped().size() <= kMaxMetadataBytes) {
      actor.metadata.insert(std::move(attribute));
    } else {
      actor.chain.notices.push_back(
          absl::StrFormat("Left out '%s', which is larger than %s.", key,
                          FormatBytes(kMaxMetadataBytes)));
    }
  }
  const std::vector<float>& log_std = actor.chain.log_std;
  if (!log_std.empty() && log_std.size() <= kMaxLogStds) {
    actor.metadata[kLogStdKey] =
        absl::StrJoin(log_std, ",", [](std::string* text, float x) {
          absl::StrAppendFormat(text, "%.9g", x);
        });
  }
  if (root.children.contains("example")) {
    ASSIGN_OR_RETURN(const Group sides, tree.ReadGroup("/example"));
    Example& example = actor.example.emplace();
    for (size_t i = 0; i < actor.chain.inputs.size(); ++i) {
      ASSIGN_OR_RETURN(example.inputs.emplace_back(),
                       ReadExampleSide(tree, sides, "input", i));
    }
    ASSIGN_OR_RETURN(example.outputs.emplace_back(),
                     ReadExampleSide(tree, sides, "output", 0));
  }
  for (size_t i = 0; i < actor.chain.inputs.size(); ++i) {
    ASSIGN_OR_RETURN(actor.input_shapes.emplace_back(), ShapeOfInput(actor, i));
  }
  return actor;
}

bool IsGru(const NodeSpec& spec) { return spec.layer->type() == Gru::kType; }

absl::StatusOr<Graph> Assemble(const Actor& actor, const Guess& guess) {
  GraphBuilder builder;
  for (const auto& [key, text] : actor.metadata) {
    RETURN_IF_ERROR(builder.SetMetadata(key, text));
  }
  std::vector<ValueId> inputs;
  for (const Shape& shape : actor.input_shapes) {
    const std::string name = actor.input_shapes.size() == 1
                                 ? "input"
                                 : absl::StrCat("input_", inputs.size());
    ASSIGN_OR_RETURN(inputs.emplace_back(), builder.AddInput(name, shape));
  }
  std::vector<NodeSpec> nodes = actor.chain.nodes;
  if (guess.td3_head) {
    const auto last = static_cast<ValueId>(nodes.size()) - 1;
    nodes.emplace_back(Td3Head("td3_sampling")).inputs = {last};
  }
  std::vector<ValueId> results;
  size_t gru = 0;
  for (NodeSpec& spec : nodes) {
    for (ValueId& input : spec.inputs) {
      input = input < 0 ? inputs[-1 - input] : results[input];
    }
    if (IsGru(spec)) {
      spec.layer =
          std::make_shared<Gru>(static_cast<const Gru&>(*spec.layer).hidden(),
                                guess.fast_tanh[gru++]);
    } else if (spec.layer->type() == Bound::kType) {
      FillTd3Head(spec, builder.shape(spec.inputs[0]).back());
    }
    ASSIGN_OR_RETURN(results.emplace_back(), builder.AddNode(std::move(spec)));
  }
  RETURN_IF_ERROR(builder.AddOutput("output", results.back()));
  return std::move(builder).Build();
}

// Whether a TD3 head, which a tar leaves out, could follow the last layer.
bool MayHideTd3Head(const Actor& actor, Format format) {
  // Only PPO's actors have a log_std.
  if (format != Format::kRltoolsTar || !actor.chain.log_std.empty())
    return false;
  return !actor.example ||
         std::ranges::all_of(actor.example->outputs[0].values,
                             [](float y) { return std::abs(y) <= 1; });
}

// The plainest first.
std::vector<Guess> Guesses(const Actor& actor, Format format,
                           const ImportOptions& options) {
  const size_t grus = std::ranges::count_if(actor.chain.nodes, IsGru);
  std::vector<Guess> guesses = {
      {std::vector<bool>(grus, options.gru_fast_tanh.value_or(false))}};
  if (!options.gru_fast_tanh && grus > kMaxMixedGrus) {
    guesses.push_back({std::vector<bool>(grus, true)});
  } else if (!options.gru_fast_tanh) {
    std::vector<unsigned> masks((size_t{1} << grus) - 1);
    std::iota(masks.begin(), masks.end(), 1);
    std::ranges::stable_sort(masks, {}, std::popcount<unsigned>);
    for (const unsigned mask : masks) {
      Guess& guess = guesses.emplace_back();
      for (size_t i = 0; i < grus; ++i)
        guess.fast_tanh.push_back(mask >> i & 1);
    }
  }
  if (format == Format::kRltoolsTar && options.td3_head) {
    for (Guess& guess : guesses) guess.td3_head = *options.td3_head;
  } else if (MayHideTd3Head(actor, format)) {
    for (size_t i = 0, count = guesses.size(); i < count; ++i) {
      guesses.push_back({guesses[i].fast_tanh, true});
    }
  }
  return guesses;
}

// A wrong guess would give plausible actions, so there must be none left.
absl::Status CheckNothingIsOpen(const Actor& actor, const Guess& guess,
                                Format format, const ImportOptions& options) {
  if (!guess.fast_tanh.empty() && !actor.example && !options.gru_fast_tanh) {
    return Invalid(
        "it has no example to tell whether its GRU uses FAST_TANH; give the "
        "option gru-fast-tanh, as false if it was built with RLtools' default");
  }
  if (!guess.td3_head && !options.td3_head && MayHideTd3Head(actor, format) &&
      actor.chain.nodes.back().layer->type() == Combination::kType) {
    return Invalid(
        "a tar does not record whether a TD3 head clamps the output to [-1, "
        "1], and no example reaches those bounds; give the option td3-head, as "
        "true or false, or bring the HDF5 checkpoint");
  }
  return absl::OkStatus();
}

void ExplainGuess(const Actor& actor, const Guess& guess,
                  const ImportOptions& options,
                  std::vector<std::string>& notices) {
  size_t gru = 0;
  for (const NodeSpec& spec : actor.chain.nodes) {
    if (!IsGru(spec) || !guess.fast_tanh[gru++]) continue;
    notices.push_back(absl::StrFormat(
        "GRU %s uses FAST_TANH, as the %s.", Quote(spec.name),
        options.gru_fast_tanh ? "import option says" : "example shows"));
  }
  if (guess.td3_head) {
    notices.push_back(absl::StrFormat(
        "The output is clamped to [-1, 1]: the %s a TD3 head, which a tar does "
        "not record.",
        options.td3_head ? "import option names" : "example shows"));
  }
}

// A guess, and how well its graph reproduces the example.
struct Fit {
  const Guess* guess;
  Graph graph;
  Replay replay;
};

// `plainest` is the graph of the first guess.
absl::StatusOr<Fit> BestFit(const Actor& actor,
                            const std::vector<Guess>& guesses,
                            const Graph& plainest, ExamplePrecision precision) {
  std::optional<Fit> best;
  for (const Guess& guess : guesses) {
    ASSIGN_OR_RETURN(Graph graph, best ? Assemble(actor, guess) : plainest);
    ASSIGN_OR_RETURN(Replay replay,
                     ReplayExample(graph, *actor.example, precision));
    const double factor =
        best && best->replay.misfit <= 1 ? kDecisiveFactor : 1;
    if (!best || replay.misfit * factor < best->replay.misfit) {
      best = Fit{&guess, std::move(graph), std::move(replay)};
    }
    if (best->replay.misfit <= kPerfectFit) break;
  }
  return *std::move(best);
}

bool IsAllBfloat16(const Tensor& tensor) {
  return std::ranges::all_of(tensor.values, [](float value) {
    return (std::bit_cast<uint32_t>(value) & 0xffff) == 0;
  });
}

// No file records the type of its sums, and one may hold bfloat16 numbers as
// float32. So this goes by the values of the outputs or of the weights.
bool MayComputeInBfloat16(const Actor& actor) {
  if (IsAllBfloat16(actor.example->outputs[0])) return true;
  bool found = false;
  for (const NodeSpec& spec : actor.chain.nodes) {
    for (const auto& [name, tensor] : spec.parameters) {
      if (!name.starts_with("weights")) continue;
      if (!IsAllBfloat16(tensor)) return false;
      found = true;
    }
  }
  return found;
}

// The fit that reproduces the example, or a refusal.
absl::StatusOr<Fit> FitExample(Actor& actor, const std::vector<Guess>& guesses,
                               const Graph& plainest,
                               const ImportOptions& options,
                               std::vector<std::string>& notices) {
  ASSIGN_OR_RETURN(
      Fit fit, BestFit(actor, guesses, plainest, ExamplePrecision::kFloat32));
  if (fit.replay.misfit > 1 && MayComputeInBfloat16(actor)) {
    ASSIGN_OR_RETURN(
        fit, BestFit(actor, guesses, plainest, ExamplePrecision::kBfloat16));
    // Stored and exported files check their example at float32's precision.
    actor.example = fit.replay.computed;
    notices.emplace_back(
        "The example matches at the precision of bfloat16. The model is "
        "computed in float32, and its example now holds those results.");
  }
  const absl::Status status = fit.replay.Accept(notices);
  if (!status.ok() && options.gru_fast_tanh && !fit.guess->fast_tanh.empty()) {
    return Invalid(
        "%s, or the FAST_TANH import option is wrong: leave it unset to let "
        "the example decide",
        status.message());
  }
  if (!status.ok() && options.td3_head) {
    return Invalid("%s, or the option td3-head is wrong", status.message());
  }
  RETURN_IF_ERROR(status);
  return fit;
}

}  // namespace

absl::StatusOr<Checkpoint> ReadRltools(Tree& tree, Format format,
                                       const ImportOptions& options) {
  ASSIGN_OR_RETURN(Actor actor, ReadActor(tree, format));
  const std::vector<Guess> guesses = Guesses(actor, format, options);
  const Guess* best = guesses.data();
  ASSIGN_OR_RETURN(Graph graph, Assemble(actor, *best));
  std::vector<std::string> notices = actor.chain.notices;
  if (actor.example) {
    ShapeAsSequences(actor.example->outputs[0],
                     std::ssize(graph.shape(graph.outputs()[0].value)));
    ASSIGN_OR_RETURN(Fit fit,
                     FitExample(actor, guesses, graph, options, notices));
    best = fit.guess;
    graph = std::move(fit.graph);
  }
  RETURN_IF_ERROR(CheckNothingIsOpen(actor, *best, format, options));
  ExplainGuess(actor, *best, options, notices);
  return Checkpoint{std::move(graph), std::move(actor.example), format,
                    std::move(notices)};
}

}  // namespace reflexd
