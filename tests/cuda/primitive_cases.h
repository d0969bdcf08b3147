#pragma once

// Primitives with their operands, at the sizes where the CUDA backend changes
// its way of running them. Layers are the business of the shared backend table.

#include <functional>
#include <string>
#include <vector>

#include "core/base/random.h"
#include "core/ops/primitives.h"

namespace reflexd {

struct CaseOperand {
  int64_t size = 1;
  bool shared = false;
  std::function<float(Random&)> draw = [](Random& random) {
    return random.Uniform(1);
  };
};

struct PrimitiveCase {
  // Which of the serving paths take it.
  enum class Served { kBoth, kInAGraph, kNever };

  std::string name;
  ops::Primitive primitive;
  std::vector<CaseOperand> inputs;
  std::vector<CaseOperand> outputs;  // Drawn too, for those that are added to.
  Served served = Served::kBoth;
};

std::vector<PrimitiveCase> ElementwiseCases();
std::vector<PrimitiveCase> SumCases();
std::vector<PrimitiveCase> WindowCases();

// A case's operands, inputs first, for some rows.
struct CaseData {
  CaseData(const PrimitiveCase& c, int64_t rows);

  // With operand i at `addresses[i]`. It lives until the next call.
  ops::Invocation CallAt(const std::vector<float*>& addresses);
  // The operands after the scalar reference has run.
  std::vector<std::vector<float>> Expected();

  const PrimitiveCase& source;
  int64_t rows;
  std::vector<std::vector<float>> values;
  std::vector<ops::Argument> arguments;
};

}  // namespace reflexd
