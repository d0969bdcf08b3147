#pragma once

// The parts of the operator Attention that a growing cache needs too.

#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {

// [B, T, heads * D] as [B, heads, T, D]. The latter passes through.
Ref Heads(Program& p, Ref x, int64_t heads);

// What the queries attend to, with the past in front.
struct Attendable {
  Ref keys = nullptr;  // Both are [B, heads, T, D].
  Ref values = nullptr;
  Ref cached = nullptr;  // How many keys precede the first query.
  Ref used = nullptr;    // How many keys count, or null if all do.
};

// Lowers the rest of an Attention node.
Ref AttendTo(Program& p, NodeReader& node, const Attendable& all);

}  // namespace reflexd::onnx_import
