#pragma once

#include <set>

#include "core/onnx/terms/rewriter.h"

namespace reflexd::onnx_import {

// The same outputs from fewer terms: layers that an exporter spelled out are
// put together again, and constant scales and offsets go into weights. What
// matches nothing stays as it is.
Refs Fuse(Program& program, const Refs& outputs);

// Its parts, each in a file of its own. The first four return null or a
// replacement for `term`.
Ref FuseStandardize(Rewriter& rewriter, Ref term);
Ref FuseWeights(Rewriter& rewriter, Ref term, const std::set<Ref>& pinned);
Ref FuseAttention(Rewriter& rewriter, Ref term);
Ref HoistFixedColumns(Rewriter& rewriter, Ref term);
Refs FuseCells(Program& program, const Refs& outputs);

// The weights that several layers read, with other constants around each. To
// move those into the weights would untie them, and make a copy for each layer.
std::set<Ref> PinnedWeights(const Refs& outputs);

// A constant as one number for each entry of `axes` of `shape`, if it varies
// along no others. Otherwise null.
Ref Along(Program& program, Ref constant, const Shape& shape, const Ints& axes);
// The last axes of `x` for each entry of which `constant` has a number.
Ints CoveredAxes(Ref constant, Ref x);
bool AllFinite(Program& program, Ref constant);

}  // namespace reflexd::onnx_import
