#include "core/graph/builder.h"

#include <cmath>

#include "core/layers/registry.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using Parameters = std::map<std::string, Tensor>;

// Input "x" of `shape`, and the one layer "it".
absl::StatusOr<Graph> Single(
    const Shape& shape, const LayerSpec& layer, Parameters parameters = {},
    std::optional<Initializer> initializer = Initializer{}) {
  GraphBuilder builder;
  ASSIGN_OR_RETURN(const ValueId x, builder.AddInput("x", shape));
  ASSIGN_OR_RETURN(LayerPtr made, MakeLayer(layer.type, layer.options));
  ASSIGN_OR_RETURN(
      const ValueId y,
      builder.AddNode({"it", made, {x}, std::move(parameters), initializer}));
  RETURN_IF_ERROR(builder.AddOutput("y", y));
  return std::move(builder).Build();
}

float Largest(absl::Span<const float> values) {
  const auto [low, high] = std::ranges::minmax(values);
  return std::max(-low, high);
}

TEST(GraphBuilder, RefusesBadParametersByLayerAndName) {
  const auto with = [](const char* name, Tensor tensor) {
    return Single({3}, DenseLayer(2), {{name, std::move(tensor)}});
  };
  EXPECT_TRUE(IsInvalid(with("weights", Tensor::Filled({3, 2}, 0)),
                        {"'it'", "'weights'", "[3, 2]", "[2, 3]"}));
  EXPECT_TRUE(IsInvalid(with("bias", {{2}, {0}}), {"1 values"}));
  EXPECT_TRUE(
      IsInvalid(with("bias", {{2}, {0, NAN}}), {"value 1", "non-finite"}));
  EXPECT_TRUE(IsInvalid(with("bias", {{2}, {INFINITY, 0}}), {"non-finite"}));
  EXPECT_TRUE(
      IsInvalid(with("biases", {{2}, {0, 0}}), {"'biases'", "weights, bias"}));
  EXPECT_TRUE(IsInvalid(Single({3}, DenseLayer(2), {}, std::nullopt),
                        {"'weights'", "missing"}));
  EXPECT_TRUE(IsInvalid(Single({3}, GruLayer(2), {{"initial_h", {{1}, {0}}}}),
                        {"'initial_h'", "[2]"}));
  EXPECT_TRUE(IsInvalid(
      Single({1}, {"bound"}, {{"lower", {{1}, {2}}}, {"upper", {{1}, {1}}}}),
      {"above upper"}));
}

TEST(GraphBuilder, RefusesShapesThatALayerCannotTake) {
  EXPECT_TRUE(IsInvalid(Single({2, 3}, GruLayer(2)), {"vector", "[2, 3]"}));
  EXPECT_TRUE(IsInvalid(Single({}, DenseLayer(2)), {"scalar"}));
  EXPECT_TRUE(IsInvalid(Single({3}, {"sample_and_squash"}), {"3 values"}));
  EXPECT_TRUE(IsInvalid(Single({0}, DenseLayer(2)), {"'x'", "below 1"}));
  EXPECT_TRUE(IsInvalid(Single({3}, DenseLayer(0)), {"'out'"}));
}

TEST(GraphBuilder, RefusesHugeSizesBeforeAllocating) {
  EXPECT_TRUE(
      IsInvalid(Single({INT64_MAX, INT64_MAX}, DenseLayer(1)), {"limit"}));
  EXPECT_TRUE(IsInvalid(Single(Shape(9, 1), DenseLayer(1)), {"9 axes"}));
  EXPECT_TRUE(IsInvalid(Single({1 << 26}, DenseLayer(1 << 26)), {"limit"}));
  EXPECT_TRUE(IsInvalid(Single({1}, GruLayer(kMaxStateSize + 1)), {"limit"}));
}

TEST(GraphBuilder, ChecksNamesAndWiring) {
  GraphBuilder builder;
  const ValueId x = Must(builder.AddInput("x", {2}));
  const ValueId state = Must(builder.AddState("s", Tensor::Filled({3}, 0)));
  const auto fresh = [&] { return builder; };
  EXPECT_TRUE(IsInvalid(fresh().AddInput("s", {1}), {"'s'", "twice"}));
  EXPECT_TRUE(IsInvalid(fresh().AddInput("a\nb", {1}), {"printable"}));
  EXPECT_TRUE(IsInvalid(fresh().AddOutput("y", 7), {"not part"}));
  EXPECT_TRUE(IsInvalid(fresh().Find("z"), {"'z'"}));
  EXPECT_TRUE(IsInvalid(fresh().SetNextState(state, x), {"[3]", "[2]"}));
  EXPECT_TRUE(IsInvalid(fresh().SetNextState(x, x), {"not a state"}));
  EXPECT_TRUE(IsInvalid(fresh().Build(), {"no output"}));
  ASSERT_OK(builder.AddOutput("y", x));
  EXPECT_TRUE(IsInvalid(fresh().AddOutput("y", x), {"two outputs"}));
  EXPECT_TRUE(IsInvalid(fresh().Build(), {"'s'", "no next value"}));
  EXPECT_TRUE(IsInvalid(GraphBuilder().Build(), {"no input"}));
}

TEST(GraphBuilder, GivesARecurrentLayerItsStates) {
  const Graph graph =
      Must(Single({3}, LstmLayer(2), {{"initial_c", {{2}, {1, 2}}}}));
  ASSERT_EQ(graph.states().size(), 2);
  EXPECT_EQ(graph.values()[graph.states()[1].current].name, "it.c");
  EXPECT_EQ(graph.values()[graph.states()[1].next].name, "it:1");
  EXPECT_EQ(graph.states()[0].initial->values, std::vector<float>({0, 0}));
  EXPECT_EQ(graph.states()[1].initial->values, std::vector<float>({1, 2}));
  EXPECT_EQ(graph.ParameterCount(), 8 * (3 + 2 + 1 + 1));
}

TEST(Initializer, FillsEachSchemesRange) {
  const Node uniform = Must(Single({100}, DenseLayer(500))).nodes()[0];
  EXPECT_NEAR(Largest(uniform.parameter(0)), 0.0995,
              0.0005 + 1e-7);  // 1/sqrt(in)
  EXPECT_NEAR(Largest(uniform.parameter(1)), 0.095, 0.005 + 1e-7);
  const Node glorot = Must(Single({100}, DenseLayer(50), {},
                                  Initializer{Initializer::Scheme::kGlorot}))
                          .nodes()[0];
  EXPECT_NEAR(Largest(glorot.parameter(0)), 0.199,
              0.001 + 1e-7);  // sqrt(6/150)
  EXPECT_EQ(Largest(glorot.parameter(1)), 0);
}

TEST(Initializer, DependsOnTheSeedAndNotOnOtherParameters) {
  const auto bias = [](uint64_t seed, Parameters given) {
    return *Must(Single({3}, DenseLayer(4), std::move(given),
                        Initializer{.seed = seed}))
                .nodes()[0]
                .parameters[1]
                .tensor;
  };
  EXPECT_EQ(bias(1, {}), bias(1, {{"weights", Tensor::Filled({4, 3}, 0)}}));
  EXPECT_NE(bias(1, {}), bias(2, {}));
}

TEST(Options, AreCheckedByName) {
  EXPECT_TRUE(IsInvalid(MakeLayer("gru", {}), {"'hidden'", "missing"}));
  EXPECT_TRUE(IsInvalid(MakeLayer("gru", {{"hiden", 2.0}}),
                        {"'hiden'", "hidden, fast_tanh"}));
  EXPECT_TRUE(IsInvalid(MakeLayer("gru", {{"hidden", 2.5}}), {"whole", "2.5"}));
  EXPECT_TRUE(IsInvalid(MakeLayer("gru", {{"hidden", 1e300}}), {"whole"}));
  EXPECT_TRUE(IsInvalid(MakeLayer("gru", {{"hidden", 2.0}, {"fast_tanh", 1.0}}),
                        {"true or false"}));
  EXPECT_TRUE(IsInvalid(
      MakeLayer("standardize", {{"running_mean", std::vector<double>{NAN}}}),
      {"finite"}));
  EXPECT_TRUE(
      IsInvalid(MakeLayer("activation", {{"function", std::string("swish")}}),
                {"'swish'", "relu"}));
  EXPECT_TRUE(IsInvalid(MakeLayer("rnn", {}), {"'rnn'", "lstm"}));
}

TEST(Tensor, FindsANonFiniteValueAtEveryPosition) {
  std::vector<float> values(50, 3e38F);
  EXPECT_EQ(FindNonFinite(values), std::nullopt);
  for (int i = 49; i >= 0; --i) {
    values[i] = i % 2 == 0 ? NAN : -INFINITY;
    ASSERT_EQ(FindNonFinite(values), i);
  }
}

}  // namespace
}  // namespace reflexd
