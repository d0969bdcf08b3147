// Takes the part of a product that is the same in every turn out of its loop.

#include "core/onnx/fuse/fuse.h"

namespace reflexd::onnx_import {
namespace {

// Fewer weights are quicker to apply again than the two parts are to add.
constexpr int64_t kLeastHoistedWeights = 4096;

}  // namespace

Ref HoistFixedColumns(Rewriter& r, Ref term) {
  if (term->op != Op::kDense || term->turn == nullptr ||
      !r.Alone(term->inputs[1]))
    return nullptr;
  const Ref x = term->inputs[0];
  const Ref joined = x->op == Op::kUnary ? x->inputs[0] : x;
  const int64_t last = term->rank() - 1;
  if (joined->op != Op::kConcat || joined->axes[0] != last) return nullptr;
  const Ref weights = term->inputs[1];
  int64_t fixed_columns = 0;
  for (const Ref part : joined->inputs) {
    if (part->turn == nullptr) fixed_columns += part->shape[last];
  }
  if (fixed_columns * weights->shape[0] < kLeastHoistedWeights) return nullptr;

  Program& p = r.p;
  const auto product = [&](bool fixed, Ref bias) {
    Refs values;
    Refs columns;
    int64_t start = 0;
    for (const Ref part : joined->inputs) {
      if ((part->turn == nullptr) == fixed) {
        values.push_back(part);
        columns.push_back(p.Slice(weights, 1, start, part->shape[last]));
      }
      start += part->shape[last];
    }
    Ref input = p.Concat(values, last);
    if (x != joined) input = p.Unary(x->function, input, x->alpha);
    return p.Dense(input, p.Concat(columns, 1), bias);
  };
  const Ref once =
      product(true, term->inputs.size() > 2 ? term->inputs[2] : nullptr);
  return p.Add(product(false, nullptr), once);
}

}  // namespace reflexd::onnx_import
