#include "tests/cuda/primitive_cases.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/ops/reference.h"

namespace reflexd {
namespace {

using Cases = std::vector<PrimitiveCase>;
using enum PrimitiveCase::Served;

CaseOperand Shared(int64_t size) { return {size, true}; }

CaseOperand Whole(int64_t size, int64_t lowest, int64_t highest) {
  return {
      size, false, [=](Random& random) {
        return static_cast<float>(lowest + random.Below(highest - lowest + 1));
      }};
}

// With `odd` for one in `every` values.
CaseOperand Mixed(CaseOperand usual, float odd, int64_t every) {
  usual.draw = [=, draw = usual.draw](Random& random) {
    return random.Below(every) == 0 ? odd : draw(random);
  };
  return usual;
}

void AddFunctions(Cases& cases) {
  // Quarters meet the ties and the equal pairs, and round the same everywhere.
  const CaseOperand x =
      Mixed({60, false,
             [](Random& random) {
               return static_cast<float>(random.Below(25) - 12) / 4;
             }},
            NAN, 15);
  for (int i = 0; i < kFunctionCount; ++i) {
    const auto function = static_cast<Function>(i);
    const size_t arity = ArityOf(function);
    cases.push_back(
        {absl::StrCat("function ", i),
         ops::Map{{function, 0.3F}, {60}, std::vector(arity, Shape{1})},
         std::vector(arity, x),
         {{60}}});
  }
}

void AddMoves(Cases& cases, int64_t n, PrimitiveCase::Served served) {
  cases.push_back({"broadcast",
                   ops::Map{{Function::kMultiplyAdd},
                            {2, n, 3},
                            {{3, 0, 1}, {0, 1, 0}, {n, 1, 0}}},
                   {{6}, Shared(n), {2 * n}},
                   {{6 * n}},
                   served});
  // A transpose and a reversed constant, with a border between them.
  cases.push_back({"rearrange",
                   ops::Rearrange{{{{n, 3}, {0, {1, n}}, {1, {6, 1}}},
                                   {{n}, {n - 1, {-1}}, {5, {6}}}},
                                  -2.0F},
                   {{3 * n}, Shared(n)},
                   {{6 * n}},
                   served});
}

void AddLookups(Cases& cases) {
  for (const bool shared : {false, true}) {
    const ops::Lookup lookup{2, 7, 5, 9, /*wrap=*/!shared, shared ? 3 : -1};
    const CaseOperand ids = Mixed(Whole(9, -8, 7), 0.5F, 20);
    const CaseOperand table{70, shared};
    cases.push_back({"lookup", lookup, {table, ids}, {{90}}});
    cases.push_back({"lookup gradient",
                     ops::LookupGradient{lookup},
                     {ids, {90}},
                     {table},
                     kNever});
  }
  // Served alone, its other entries would never have been written.
  cases.push_back(
      {"collect", ops::Collect{13}, {{13}, Whole(1, 0, 4)}, {{65}}, kNever});
}

void AddGates(Cases& cases) {
  using enum ops::Gates::Kind;
  for (const auto kind : {kGru, kFastGru, kLstm}) {
    const ops::Gates gates{kind, 13};
    const CaseOperand h{13};
    const CaseOperand sums{gates.count() * h.size, false,
                           [](Random& random) { return random.Uniform(4); }};
    PrimitiveCase forward{"gates", gates, {sums, sums, h}, {h}};
    PrimitiveCase cell{"cell", ops::Cell{gates, 5}, {{5}, h}, {h}};
    PrimitiveCase backward{"gates gradient",
                           ops::GatesGradient{gates},
                           {sums, sums, h, h},
                           {sums, h, sums},
                           kNever};
    if (kind == kLstm) {
      forward.outputs = cell.outputs = {h, h};
      cell.inputs.push_back(h);
      backward.inputs.push_back(h);
      backward.outputs.pop_back();
    }
    for (const int64_t depth : {5, 13, 1, 1}) {
      cell.inputs.push_back(Shared(sums.size * depth));
    }
    cases.insert(cases.end(), {forward, cell, backward});
  }
}

void AddProducts(Cases& cases) {
  for (const Function f :
       {Function::kIdentity, Function::kRelu, Function::kSilu}) {
    const ops::Dense dense{3, 37, 5, {f}};
    cases.push_back({"dense", dense, {{111}, Shared(185)}, {{15}}});
    cases.push_back(
        {"dense with bias", dense, {{111}, Shared(185), Shared(5)}, {{15}}});
  }
  cases.push_back({"dense weight gradient",
                   ops::DenseWeightGradient{{3, 37, 5}},
                   {{111}, {15}},
                   {Shared(185)},
                   kNever});
  for (int bits = 0; bits < 32; ++bits) {
    const auto bit = [&](int i) { return (bits >> i & 1) != 0; };
    const int64_t count = bit(0) ? 2 : 1;
    cases.push_back({absl::StrCat("matmul ", bits),
                     ops::MatMul{count, 3, 7, 5, bit(1), bit(2)},
                     {{count * 21, bit(3)}, {count * 35, bit(4)}},
                     {{count * 15}}});
  }
  cases.push_back({"more matrices than one call takes",
                   ops::MatMul{23'000, 1, 1, 1},
                   {{23'000}, {23'000}},
                   {{23'000}},
                   kNever});
}

void AddReductions(Cases& cases) {
  using Method = ops::Reduce::Method;
  // The long ones take two stages.
  for (const auto& [outer, length, inner] : {std::array<int64_t, 3>{3, 1, 2},
                                             {5, 77, 1},
                                             {2, 21, 3},
                                             {1, 131, 33},
                                             {1, 4200, 2}}) {
    const int64_t size = outer * length * inner;
    const std::string name = absl::StrCat(" of ", length, " by ", inner);
    for (int i = 0; i <= static_cast<int>(Method::kArgMin); ++i) {
      const auto method = static_cast<Method>(i);
      // Ties, and about one NaN in a row.
      const CaseOperand x =
          method <= Method::kMean
              ? CaseOperand{size}
              : Mixed(Mixed(Whole(size, 0, length / 3), -INFINITY, 9 * length),
                      NAN, size);
      cases.push_back({absl::StrCat("reduce ", i, name),
                       ops::Reduce{method, outer, length, inner},
                       {x},
                       {{outer * inner}}});
    }
    cases.push_back({"sum rows" + name,
                     ops::SumRows{outer * length, inner},
                     {{size}},
                     {Shared(inner)},
                     kNever});
  }
}

void AddNorms(Cases& cases) {
  for (const int64_t width : {1, 2, 45, 600, 8200}) {
    const auto served = width > 600 ? kInAGraph : kBoth;
    const int64_t lines = width > 45 ? 2 : 5;
    const int64_t size = lines * width;
    for (const bool empty_is_zero : {false, true}) {
      for (const int64_t every : {1, 2}) {
        cases.push_back({absl::StrCat("softmax of ", width),
                         ops::Softmax{lines, width, empty_is_zero},
                         {Mixed({size}, -INFINITY, every)},
                         {{size}},
                         served});
      }
    }
    const CaseOperand far{
        size, false, [](Random& random) { return 1000 + random.Uniform(1); }};
    cases.push_back({absl::StrCat("layer norm of ", width),
                     ops::LayerNorm{lines, width, 1e-3F},
                     {far, Shared(width), Shared(width)},
                     {{size}},
                     served});
    cases.push_back({absl::StrCat("layer norm gradient of ", width),
                     ops::LayerNormGradient{{lines, width, 1e-3F}},
                     {{size}, Shared(width), {size}},
                     {{size}, {size}},
                     kNever});
  }
  const ops::BatchNorm norm{7, 5, 1e-3F, 0.1F};
  const CaseOperand x{35};
  const CaseOperand each = Shared(5);
  cases.push_back({"batch norm",
                   norm,
                   {x, each, each},
                   {x, each, each, each, each},
                   kNever});
  cases.push_back({"batch norm gradient",
                   ops::BatchNormGradient{norm},
                   {x, each, each, each, x},
                   {x, each, each},
                   kNever});
}

// A third of them are plain, with even padding and no dilation.
ops::Window RandomWindow(Random& random, bool plain, bool for_pool) {
  while (true) {
    ops::Window w{.in = 1 + random.Below(9),
                  .kernel = 1 + random.Below(4),
                  .stride = 1 + random.Below(3),
                  .dilation = plain ? 1 : 1 + random.Below(2),
                  .before = random.Below(3)};
    w.after = plain ? w.before : random.Below(3);
    const int64_t room =
        w.in + w.before + w.after - (w.kernel - 1) * w.dilation - 1;
    if (room < 0) continue;
    const bool ceil_mode = for_pool && !plain && random.Below(2) == 0;
    w.out = (room + (ceil_mode ? w.stride - 1 : 0)) / w.stride + 1;
    bool real = true;
    for (int64_t i = 0; i < w.out; ++i) real &= w.At(i).count > 0;
    if (real || !for_pool) return w;
  }
}

void AddConvolution(Cases& cases, int seed) {
  Random random(seed);
  const int64_t groups = 1 + random.Below(3);
  const ops::Convolution op{RandomWindow(random, seed % 3 == 0, false),
                            RandomWindow(random, seed % 3 == 0, false),
                            groups * (1 + random.Below(3)),
                            groups * (1 + random.Below(3)),
                            groups,
                            (seed & 1) != 0,
                            (seed & 2) != 0,
                            {(seed & 4) != 0 ? Function::kRelu : Function{}}};
  const CaseOperand x{op.height.in * op.width.in * op.channels};
  const CaseOperand y{op.height.out * op.width.out * op.filters};
  const CaseOperand weights = Shared(op.filters * op.depth());
  const std::string name = absl::StrCat("convolution ", seed);
  cases.push_back({name, op, {x, weights}, {y}});
  if (op.bias) cases.back().inputs.push_back(Shared(op.filters));
  if (op.residual) cases.back().inputs.push_back(y);
  cases.push_back({name + " to its input",
                   ops::ConvolutionInputGradient{op},
                   {y, weights},
                   {x},
                   kNever});
  cases.push_back({name + " to its weights",
                   ops::ConvolutionWeightGradient{op},
                   {x, y},
                   {weights},
                   kNever});
}

void AddPool(Cases& cases, int seed) {
  Random random(seed);
  const auto window = [&] {
    if (seed % 4 < 3) return RandomWindow(random, seed % 4 == 0, true);
    return ops::Window{.in = 1 + random.Below(9),
                       .out = seed % 8 == 3 ? 1 : 1 + random.Below(5),
                       .adaptive = true};
  };
  const ops::Pool op{static_cast<ops::Pool::Method>(seed % 3), window(),
                     window(), 1 + random.Below(4)};
  const CaseOperand x{op.height.in * op.width.in * op.channels};
  const CaseOperand y{op.height.out * op.width.out * op.channels};
  const std::string name = absl::StrCat("pool ", seed);
  PrimitiveCase backward{
      name + " back", ops::PoolGradient{op}, {y}, {x}, kNever};
  if (op.method == ops::Pool::Method::kMax) {
    const CaseOperand odd = Mixed(
        Mixed(Whole(x.size, -2, 0), -INFINITY, 1 + seed / 12 % 2), NAN, 30);
    cases.push_back({name, op, {odd}, {y}});
    cases.push_back({name + " with indices", op, {odd}, {y, y}});
    backward.inputs.push_back(y);
  } else {
    cases.push_back({name, op, {x}, {y}});
  }
  cases.push_back(backward);
}

}  // namespace

std::vector<PrimitiveCase> ElementwiseCases() {
  Cases cases = {{"noise", ops::Noise{0.3F, 5}, {}, {{300}}, kNever}};
  AddFunctions(cases);
  AddMoves(cases, 7, kBoth);
  AddMoves(cases, 3000, kInAGraph);
  AddLookups(cases);
  AddGates(cases);
  return cases;
}

std::vector<PrimitiveCase> SumCases() {
  Cases cases;
  AddProducts(cases);
  AddReductions(cases);
  AddNorms(cases);
  return cases;
}

std::vector<PrimitiveCase> WindowCases() {
  Cases cases;
  for (int seed = 0; seed < 48; ++seed) {
    AddConvolution(cases, seed);
    AddPool(cases, seed);
  }
  return cases;
}

CaseData::CaseData(const PrimitiveCase& c, int64_t rows)
    : source(c), rows(rows) {
  Random random(rows, c.name);
  for (const auto* operands : {&c.inputs, &c.outputs}) {
    for (const CaseOperand& x : *operands) {
      arguments.push_back({nullptr, x.size, x.shared});
      for (float& value : values.emplace_back(x.size * (x.shared ? 1 : rows))) {
        value = x.draw(random);
      }
    }
  }
  // A maximum's indices have to be those of some input.
  const auto* gradient = std::get_if<ops::PoolGradient>(&c.primitive);
  if (gradient == nullptr || c.inputs.size() < 2) return;
  const int64_t size = c.inputs[0].size;
  ops::RunReference(gradient->of,
                    {rows,
                     {{values[2].data(), c.outputs[0].size}},
                     {{values[0].data(), size}, {values[1].data(), size}}});
}

ops::Invocation CaseData::CallAt(const std::vector<float*>& addresses) {
  for (size_t i = 0; i < addresses.size(); ++i) {
    arguments[i].data = addresses[i];
  }
  const auto all = absl::MakeConstSpan(arguments);
  return {rows, all.first(source.inputs.size()),
          all.last(source.outputs.size()), /*key=*/7};
}

std::vector<std::vector<float>> CaseData::Expected() {
  std::vector<std::vector<float>> after = values;
  std::vector<float*> addresses;
  for (std::vector<float>& operand : after) addresses.push_back(operand.data());
  ops::RunReference(source.primitive, CallAt(addresses));
  return after;
}

}  // namespace reflexd
