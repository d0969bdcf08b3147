#pragma once

// Real models with expected outputs, read in place from $REFLEXD_CORPUS or
// from ../shared/corpus beside the checkout.

#include <string>
#include <vector>

#include "core/graph/tensor.h"

#define SKIP_WITHOUT_CORPUS()   \
  if (!::reflexd::HaveCorpus()) \
  GTEST_SKIP() << "no corpus at " << ::reflexd::CorpusPath("")

namespace reflexd {

std::string CorpusPath(const std::string& relative);
bool HaveCorpus();

// A case with one input and one output, both [T, B, ...].
struct CorpusCase {
  std::string model_path;
  Tensor input;
  Tensor output;
  double tolerance = 0;
};

// The cases under rltools/.
std::vector<std::string> ServedRltoolsCases();
CorpusCase ReadRltoolsCase(const std::string& name);

}  // namespace reflexd
