#include "core/ops/emitter.h"

#include <utility>

namespace reflexd::ops {

const Buffer& Term::storage() const {
  return emitter->program().buffers[buffer];
}

Term Emitter::NewBuffer(Buffer::Kind kind, Shape shape, int64_t offset) {
  program_.buffers.push_back({kind, ElementCount(shape), offset});
  return View(static_cast<BufferId>(program_.buffers.size()) - 1,
              std::move(shape));
}

Term Emitter::Constant(std::shared_ptr<const Tensor> tensor) {
  Term term = NewBuffer(Buffer::Kind::kConstant, tensor->shape);
  program_.buffers.back().data = std::move(tensor);
  return term;
}

Term Emitter::Constant(Tensor tensor) {
  generated_ += std::ssize(tensor.values);
  return Constant(std::make_shared<const Tensor>(std::move(tensor)));
}

Term Emitter::View(BufferId buffer, Shape shape) {
  return {this, buffer, std::move(shape)};
}

Term Emitter::Emit(Primitive primitive, const std::vector<Term>& inputs,
                   Shape shape) {
  Term result = NewBuffer(Buffer::Kind::kValue, std::move(shape));
  EmitInto(std::move(primitive), inputs, {result});
  return result;
}

void Emitter::EmitInto(Primitive primitive, const std::vector<Term>& inputs,
                       const std::vector<Term>& outputs) {
  Op op{.primitive = std::move(primitive), .node = node_};
  for (const Term& term : inputs) op.inputs.push_back(term.buffer);
  for (const Term& term : outputs) op.outputs.push_back(term.buffer);
  program_.ops.push_back(std::move(op));
}

}  // namespace reflexd::ops
