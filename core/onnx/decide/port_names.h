#pragma once

// What the names of a file's ports say about state. A name is read as words,
// which punctuation, digits and capitals part.

#include "absl/strings/string_view.h"

namespace reflexd::onnx_import {

// How surely two names stand for a value and its successor, weakest first.
enum class NameMatch {
  kNone,
  kPrediction,  // obs and next_obs, which may as well be a sensor and a
                // forecast.
  kAnyState,    // state and next_state, where a robot has a state too.
  kSameWords,   // past_key_values.0.key and present.0.key.
  kSameStem,    // h_in and h_out.
};

NameMatch MatchNames(absl::string_view input, absl::string_view output);

// Such as hidden, hx, carry or kv_cache. "state" alone is not enough.
bool NamesMemory(absl::string_view name);
// Those, and any other name with the word "state".
bool NamesState(absl::string_view name);
// Such as obs, goal or joint_state.
bool NamesSensor(absl::string_view name);
// Just obs or observation, which leaves nothing for another input to observe.
bool NamesWholeObservation(absl::string_view name);
// Such as actions or action_out, but not action_std.
bool NamesAction(absl::string_view name);

}  // namespace reflexd::onnx_import
