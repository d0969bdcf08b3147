#pragma once

// Finds the batch in a traced file, and takes it out. Each `notices` is
// appended to.

#include <string>
#include <vector>

#include "core/onnx/decide/outputs.h"
#include "core/onnx/decide/ports.h"
#include "core/onnx/decide/states.h"

namespace reflexd::onnx_import {

// A file's ports as terms, with what is known of each input's axes.
struct TracedPorts {
  std::vector<InputShape> shapes;
  std::vector<NamedTerm> inputs;
  std::vector<NamedTerm> outputs;
};

// A term for each of the file's inputs, with `rows` on its symbolic batch axis.
Refs MakeInputs(const Model& model, const std::vector<InputShape>& shapes,
                int64_t rows, Program& program);

// Makes one row of an export that fixed its batch at several. Of a symbolic
// batch, it only notes whether the file mixes the rows.
void ReduceToOneRow(const Model& model, const OnnxOptions& options,
                    const Budget& budget, Program& program, TracedPorts& ports,
                    std::vector<std::string>& notices);

// Whether the ports have an axis that a row's shape leaves out.
bool HasBatchAxis(const TracedPorts& ports, const States& states,
                  const OnnxOptions& options,
                  std::vector<std::string>& notices);

// These two are for ports that have a batch axis.
Shape InputRowShape(const TracedPorts& ports, size_t input);
Shape OutputRowShape(const Model& model, const TracedPorts& ports,
                     const NamedTerm& output);

}  // namespace reflexd::onnx_import
