#pragma once

// Recognizes recurrent cells in traced terms, however they were spelled out,
// to tell which values are an old and a new state.

#include <vector>

#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {

// One operand of one term.
struct Operand {
  Ref reader = nullptr;
  size_t index = 0;

  Ref term() const { return reader->inputs[index]; }
  auto operator<=>(const Operand&) const = default;
};

struct RecurrentCell {
  enum class Kind {
    kElman,  // An activation of a sum of products.
    kGru,    // One gate blends the old state with a candidate.
    kLstm,   // One gate keeps the old state, and another admits a candidate.
  };

  Kind kind = Kind::kElman;
  Ref next = nullptr;      // The new state. Of an LSTM, that is c.
  Ref previous = nullptr;  // The old one. An Elman cell does not show it.
  Ref hidden = nullptr;    // The new h. Null for an LSTM of an unusual form.
  // Where the gates' arithmetic reads `previous`.
  std::vector<Operand> kept;
  // What the cell's weights multiply: its input and the old h.
  std::vector<Operand> weighted;
  Refs weights;
  bool has_reset_gate = false;
};

// The cells that `outputs` need, each after those that it reads. A gated cell
// is seldom anything else, but many feed-forward layers look like an Elman's.
std::vector<RecurrentCell> FindCells(const Refs& outputs);

Ref Unreshaped(Ref term);

// If `term` only moves values about, or resets them when an episode starts,
// the operands that it takes them from. Otherwise nothing.
Refs MovedOperands(Ref term);

// Follows MovedOperands to the inputs and computed terms at their end.
// Constants are left out.
Refs StateSources(Ref term);

}  // namespace reflexd::onnx_import
