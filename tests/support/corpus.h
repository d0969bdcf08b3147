#pragma once

// Real models with expected outputs, read in place from $REFLEXD_CORPUS or
// from ../shared/corpus beside the checkout.

#include <map>
#include <string>
#include <vector>

#include "core/graph/tensor.h"

#define SKIP_WITHOUT_CORPUS()   \
  if (!::reflexd::HaveCorpus()) \
  GTEST_SKIP() << "no corpus at " << ::reflexd::CorpusPath("")

namespace reflexd {

std::string CorpusPath(const std::string& relative);
bool HaveCorpus();

// A model with the results that its own runtime gave. Tensors are [T, B, ...],
// by the name of their port.
struct RecordedCase {
  std::string model_path;
  std::map<std::string, Tensor> inputs;
  std::map<std::string, Tensor> outputs;
  std::vector<std::string> state_inputs;  // Of an ONNX model.
  double tolerance = 0;
};
RecordedCase ReadCase(const std::string& json_path,
                      const std::string& model_path);

// The cases under onnx/, and the names of those in tests/data/onnx/recorded.
std::vector<std::string> OnnxCorpusCases();
std::vector<std::string> OnnxFixtures();
// Takes a name of either kind.
RecordedCase ReadOnnxCase(const std::string& name);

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
