#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/ops/keyed_noise.h"
#include "core/ops/program.h"

namespace reflexd::ops {

class Emitter;

// A buffer seen with a shape. terms.h computes with these.
struct Term {
  Emitter* emitter = nullptr;
  BufferId buffer = 0;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return ElementCount(shape); }
  int64_t width() const { return shape.empty() ? 1 : shape.back(); }
  int64_t lines() const { return size() / width(); }
  const Buffer& storage() const;
  // Of a constant.
  const std::vector<float>& values() const { return storage().data->values; }
};

// Appends to a program. It checks nothing: Layer::Resolve has.
class Emitter {
 public:
  explicit Emitter(Program& program) : program_(program) {}

  Program& program() { return program_; }
  // The layer that the following ops belong to.
  void set_node(const Node* node) { node_ = node; }

  Term NewBuffer(Buffer::Kind kind, Shape shape, int64_t offset = 0);
  Term Constant(std::shared_ptr<const Tensor> tensor);
  Term Constant(Tensor tensor);
  Term Scalar(float value) { return Constant(Tensor{{}, {value}}); }
  Term View(BufferId buffer, Shape shape);

  // Returns the op's result, a new value.
  Term Emit(Primitive primitive, const std::vector<Term>& inputs, Shape shape);
  void EmitInto(Primitive primitive, const std::vector<Term>& inputs,
                const std::vector<Term>& outputs);

  // The floats in the constants that were made here.
  int64_t generated() const { return generated_; }

 private:
  Program& program_;
  const Node* node_ = nullptr;
  int64_t generated_ = 0;
};

// What Layer::Emit works with.
struct Operands {
  Emitter& emitter;
  std::vector<Term> inputs;      // Shared where they come from a constant.
  std::vector<Term> parameters;  // In the order of the Signature.
  Shape output_shape;            // Of the first output.
  uint64_t node_index = 0;
  // Whether gradients will be taken. If so, trained parameters may change.
  bool differentiable = false;
  // Whether dropout drops, and batch norm uses the batch's statistics.
  bool training = false;
  // Whether a layer that may sample does so.
  bool explores = false;
  // The layer's keyed noise, for each row. A layer calls it at most once.
  std::function<Term(NoiseKind, const Shape&)> noise;
  // In a loop, the turn's number. It is a constant where turns are spelled out.
  Term turn;
};

}  // namespace reflexd::ops
