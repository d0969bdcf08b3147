#pragma once

// Follows a file's noise to its outputs, to tell whether the median in its
// place gives the policy's mean or likeliest action.

#include <array>
#include <unordered_map>

#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

// Of a term that depends on noise.
enum class Role {
  kNoise,   // Noise that was scaled, shifted, mixed or clipped.
  kSkewed,  // Any other function of one draw, the same for each element.
  kScores,  // Logits that were joined with such, so that their largest counts.
  kAction,  // A mean plus noise or a choice, perhaps squashed and rescaled.
  kOther,   // Such as what a network makes of noise.
};

// Values of uniform noise, with the median in the middle.
inline constexpr std::array<float, 3> kUniformProbes = {0.01F, 0.5F, 0.99F};

// A term whose elements are each the same function of their own in one draw.
struct Curve {
  Ref draw = nullptr;
  Ref values = nullptr;  // A constant: that function at three probes.
};

class NoiseRoles {
 public:
  NoiseRoles(Program& program, const Refs& outputs);

  Role Of(Ref term) const { return roles_.at(term); }
  // Null if it is none.
  const Curve* CurveOf(Ref term) const;
  // Whether one term or output reads it, once.
  bool HasOneReader(Ref term) const { return readers_.at(term) == 1; }
  // The same, for all of a draw's curves together.
  bool IsUsedOnce(Ref draw) const { return uses_.at(draw) == 1; }

 private:
  void FindCurve(Ref term);
  Role Find(Ref term) const;
  Role OfNoise(Ref term) const;
  Role OfSkewed(Ref term, Ref skewed) const;
  bool IsMostlyGreedy(Ref term) const;

  Program& p_;
  std::unordered_map<Ref, Role> roles_;
  std::unordered_map<Ref, Curve> curves_;
  std::unordered_map<Ref, int> readers_;
  std::unordered_map<Ref, int> uses_;
};

// Whether it depends on the model's inputs, and not on noise.
inline bool IsComputed(Ref term) {
  return term->random == nullptr && !term->constant();
}

// Whether it is a constant whose elements are all equal.
bool IsFilled(Program& program, Ref term);

}  // namespace reflexd::onnx_import
