#pragma once

// Tracing a module that keeps its memory in buffers turns them into constants,
// and drops what the module writes to them. Such a file gives plausible actions
// with no memory. This finds those states, and can connect them again.

#include <map>
#include <string>
#include <vector>

#include "core/onnx/decide/cells.h"
#include "core/onnx/options.h"
#include "core/onnx/trace/trace.h"

namespace reflexd::onnx_import {

struct LostState {
  std::string origin;  // The file's node, for messages.
  // These are null if the file does not show enough to carry the state.
  Ref input = nullptr;  // Stands for the state's current value.
  Ref next = nullptr;
  Ref first = nullptr;  // Its value when an episode starts.
};

bool IsAllZero(Ref constant);

// Refuses a file with lost states unless the options say to carry them, and the
// file shows how.
void CheckMayCarry(const std::vector<LostState>& lost,
                   const OnnxOptions& options);

// Whether the model is one recurrent node that returns its last state. That is
// an operator and no policy, so it starts from what the file says.
bool IsBareRecurrentNode(const Model& model);

class LostMemory {
 public:
  // Without `hold_products`, the constants that weights multiply are folded as
  // usual, so the states of spelled-out cells are found but cannot be carried.
  LostMemory(Program& program, bool hold_products)
      : p_(program), hold_products_(hold_products) {}

  // An Interceptor for Trace. It puts a stand-in for each constant that may be
  // a state, since folding would leave no sign of it.
  Refs LowerNode(const OnnxNode& node, Refs inputs, const NodeLowering& lower);

  // Whether the traced terms have stand-ins, and so differ from the file.
  bool has_stand_ins() const { return !constants_.empty(); }

  // The states that the traced `outputs` start from constants.
  std::vector<LostState> Find(const Refs& outputs);

  // After Find: `terms` computed from the states' inputs, and with every other
  // stand-in a constant again.
  Refs Reconnect(const Refs& terms);

  // The next value of a file's input that recurrent nodes start from, or null.
  Ref NextValueOf(Ref input);

 private:
  // One state of a recurrent node.
  struct Step {
    Ref start = nullptr;
    Ref next = nullptr;
    bool single = false;  // Whether the node takes one step only.
  };

  Refs LowerRecurrent(Refs inputs, const NodeLowering& lower);
  Refs LowerConcat(Refs inputs, const NodeLowering& lower);
  Ref StandIn(Ref constant);
  // The constant that `term` is or stands in for, or null.
  Ref ConstantOf(Ref term) const;
  std::vector<Operand> ConstantsLikeHidden(const RecurrentCell& cell) const;
  void AddGated(const RecurrentCell& cell, std::vector<Operand> held);
  void AddState(const RecurrentCell& cell, const std::vector<Operand>& operands,
                Ref next);
  void UndoTrialStep();
  // Whether one step from zero, with all inputs at `example`, gives the
  // constants.
  bool FollowsTrialStep(float example) const;
  // `terms` again, with the lost states connected and inputs replaced by
  // `fresh`.
  Refs Recompute(Program& p, const Refs& terms, std::map<Ref, Ref> fresh) const;

  Program& p_;
  const bool hold_products_;
  std::map<Ref, Ref> constants_;  // By their stand-ins.
  std::vector<Step> steps_;
  std::vector<LostState> histories_;
  std::vector<LostState> lost_;
  std::map<Operand, Ref> replaced_;  // With the inputs of lost states.
};

}  // namespace reflexd::onnx_import
