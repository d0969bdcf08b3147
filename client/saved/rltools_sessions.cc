#include "client/saved/rltools_sessions.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/activation.h"
#include "core/layers/combination.h"
#include "core/layers/gru.h"

namespace reflexd::saved {
namespace {

using reflex::v1::ModelInfo;
using reflex::v1::SavedSession;

struct GruGroup {
  std::string path;
  size_t hidden = 0;
};

struct Layout {
  std::set<std::string> groups;  // Of every layer.
  std::vector<GruGroup> grus;    // In the order of a session's state.
};

// An imported layer is named by its place: "layers/2/input_layer.activation" is
// in the group "layers/2". Empty for any other name.
std::string GroupInName(const std::string& name) {
  const std::vector<std::string> parts =
      absl::StrSplit(name.substr(0, name.find('.')), '/');
  size_t end = 0;
  while (end + 1 < parts.size() && parts[end] == "layers" &&
         !parts[end + 1].empty() &&
         std::ranges::all_of(parts[end + 1], absl::ascii_isdigit)) {
    end += 2;
  }
  return absl::StrJoin(parts.data(), parts.data() + end, "/");
}

// The group of each layer, if the model came from RLtools.
std::optional<std::vector<std::string>> ImportedGroups(const ModelInfo& model) {
  std::vector<std::string> groups;
  std::set<std::string> outermost;
  for (const auto& layer : model.layers()) {
    std::string group = GroupInName(layer.name());
    // The head that a tar leaves out, and that its import adds.
    if (layer.name() == "td3_sampling" && !groups.empty())
      group = absl::StrCat("layers/", outermost.size());
    if (group.empty() || (layer.type() == Gru::kType && group != layer.name()))
      return std::nullopt;
    outermost.insert(group.substr(0, group.find("/layers/")));
    groups.push_back(group);
  }
  return groups;
}

// As in an RLtools sequential, where a dense layer includes its activation.
std::vector<std::string> NumberedGroups(const ModelInfo& model) {
  std::vector<std::string> groups;
  int number = -1;
  bool after_dense = false;
  for (const auto& layer : model.layers()) {
    if (!after_dense || layer.type() != Activation::kType) ++number;
    after_dense = layer.type() == Combination::kType;
    groups.push_back(absl::StrCat("layers/", number));
  }
  return groups;
}

absl::StatusOr<Layout> LayoutOf(const ModelInfo& model) {
  if (model.states().empty()) {
    return Invalid(
        "model %s has no GRU, so it has no RLtools state; use Reflexd's own "
        "format",
        Quote(model.name()));
  }
  const std::vector<std::string> groups =
      ImportedGroups(model).value_or(NumberedGroups(model));
  Layout layout{.groups = {groups.begin(), groups.end()}};
  for (const reflex::v1::PortInfo& state : model.states()) {
    const auto owner =
        std::ranges::find_if(model.layers(), [&](const auto& layer) {
          return layer.type() == Gru::kType &&
                 layer.name() + ".h" == state.name();
        });
    if (owner == model.layers().end() || state.shape_size() != 1) {
      return Invalid(
          "state %s of model %s is not a GRU layer's own, and an RLtools state "
          "holds no other kind; use Reflexd's own format",
          Quote(state.name()), Quote(model.name()));
    }
    layout.grus.push_back({groups[owner - model.layers().begin()],
                           static_cast<size_t>(state.shape(0))});
  }
  return layout;
}

absl::Status CheckFits(const RltoolsState& state, const Layout& layout,
                       const ModelInfo& model) {
  std::map<std::string, size_t> saved, served;
  for (const auto& [path, values] : state.layers) {
    if (!values.empty()) saved[path] = values.size() / state.steps.size();
  }
  for (const GruGroup& gru : layout.grus) served[gru.path] = gru.hidden;
  if (saved == served) return absl::OkStatus();
  const auto text = [](const auto& grus) {
    return Printable(
        absl::StrJoin(grus, ", ", absl::PairFormatter(" of size ")));
  };
  return Invalid(
      "it has GRU state for %s, but version %d of %s has %s; name the model "
      "and --model-version that it was saved from",
      text(saved), model.version(), Quote(model.name()), text(served));
}

}  // namespace

absl::StatusOr<RltoolsState> ToRltools(const Sessions& sessions,
                                       const ModelInfo& model) {
  ASSIGN_OR_RETURN(const Layout layout, LayoutOf(model));
  if (sessions.empty())
    return Invalid(
        "there are no open sessions, and an RLtools state needs at least one "
        "row");
  RltoolsState state{.weights_digest = model.weights_digest()};
  for (const std::string& group : layout.groups) state.layers[group];
  size_t size = 0;
  for (const GruGroup& gru : layout.grus) size += gru.hidden;
  for (const SavedSession& session : sessions) {
    if (static_cast<size_t>(session.state_size()) != size ||
        session.step() == UINT64_MAX) {
      return Invalid(
          "session %s does not fit an RLtools state; use Reflexd's own format",
          Quote(session.session()));
    }
    state.sessions.push_back(session.session());
    state.steps.push_back(session.step() + 1);
    const float* next = session.state().data();
    for (const GruGroup& gru : layout.grus) {
      std::vector<float>& values = state.layers[gru.path];
      values.insert(values.end(), next, next + gru.hidden);
      next += gru.hidden;
    }
  }
  return state;
}

absl::StatusOr<Sessions> FromRltools(const RltoolsState& state,
                                     const ModelInfo& model) {
  ASSIGN_OR_RETURN(const Layout layout, LayoutOf(model));
  RETURN_IF_ERROR(CheckFits(state, layout, model));
  Sessions sessions;
  for (size_t row = 0; row < state.steps.size(); ++row) {
    if (state.steps[row] == 0) continue;
    SavedSession& session = sessions.emplace_back();
    session.set_session(state.sessions[row]);
    session.set_version(model.version());
    session.set_weights_digest(model.weights_digest());
    session.set_step(state.steps[row] - 1);
    for (const GruGroup& gru : layout.grus) {
      const float* first = &state.layers.at(gru.path)[row * gru.hidden];
      session.mutable_state()->Add(first, first + gru.hidden);
    }
  }
  return sessions;
}

}  // namespace reflexd::saved
