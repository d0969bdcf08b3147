#include "core/train/dataset.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/metadata.h"
#include "core/graph/recorded_arrays.h"

namespace reflexd {
namespace {

Shape Concatenated(Shape leading, const Shape& rest) {
  leading.insert(leading.end(), rest.begin(), rest.end());
  return leading;
}

Shape PositionOf(int64_t index, const Shape& shape) {
  Shape position(shape.size());
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    position[axis] = index % shape[axis];
    index /= shape[axis];
  }
  return position;
}

template <typename Allowed>
absl::Status CheckEach(const std::string& name, const Tensor& array,
                       Allowed allowed, const std::string& rule) {
  const auto bad = std::ranges::find_if_not(array.values, allowed);
  if (bad == array.values.end()) return absl::OkStatus();
  return Invalid("array %s holds %g at %s; it must hold %s", Quote(name), *bad,
                 ShapeText(PositionOf(bad - array.values.begin(), array.shape)),
                 rule);
}

absl::Status CheckWhole(const std::string& name, const Tensor& array,
                        float lowest, float highest) {
  return CheckEach(
      name, array,
      [&](float x) {
        return x >= lowest && x <= highest && x == std::floor(x);
      },
      absl::StrFormat("whole numbers from %.0f to %.0f", lowest, highest));
}

}  // namespace

std::string RowArrayName(const Graph& graph, std::string name) {
  while (std::ranges::count(graph.inputs(), name, &Port::name) > 0 ||
         std::ranges::count(graph.outputs(), name, &Port::name) > 0)
    name += '_';
  return name;
}

class Dataset::Reader {
 public:
  Reader(Arrays arrays, const Plan& plan)
      : arrays_(std::move(arrays)), plan_(plan) {}

  absl::StatusOr<Dataset> Read(const Loss& loss,
                               std::vector<std::string>& notices) && {
    const Graph& graph = *plan_.graph;
    ASSIGN_OR_RETURN(const auto targets, loss.TargetsOf(graph));
    for (const Port& port : graph.inputs()) ++uses_[port.name];
    for (const Loss::Target& target : targets) ++uses_[target.name];
    for (const auto& [name, count] : uses_) RETURN_IF_ERROR(CheckPresent(name));
    RETURN_IF_ERROR(FindLeadingAxes(graph.inputs()[0]));

    for (size_t i = 0; i < graph.inputs().size(); ++i) {
      const Port& port = graph.inputs()[i];
      if (const PlannedPort& range = plan_.inputs[i]; range.whole) {
        RETURN_IF_ERROR(CheckWhole(port.name, arrays_[port.name], range.lowest,
                                   range.highest));
      }
      RETURN_IF_ERROR(Add(port.name, graph.shape(port.value), 0));
    }
    for (const Loss::Target& target : targets) {
      RETURN_IF_ERROR(loss.kind == Loss::Kind::kCrossEntropy
                          ? AddClasses(target)
                          : Add(target.name, target.shape, 0));
    }
    RETURN_IF_ERROR(ReadResetsAndWeights());
    RETURN_IF_ERROR(LeaveOutExploring(notices));
    RETURN_IF_ERROR(ReadGivenStates(notices));
    RETURN_IF_ERROR(CheckEpisodesFitTheCache());
    for (const auto& [name, array] : arrays_) {
      if (uses_.contains(name) || IsRecordedArray(name, arrays_) ||
          std::ranges::count(graph.outputs(), name, &Port::name) > 0) {
        continue;
      }
      notices.push_back(absl::StrFormat(
          "Array %s is no port's, and is ignored.", Quote(name)));
    }
    return std::move(data_);
  }

 private:
  absl::Status CheckPresent(const std::string& name) const {
    const auto found = arrays_.find(name);
    if (found == arrays_.end()) {
      const auto quoted = [](std::string* text, const auto& entry) {
        *text += Quote(entry.first);
      };
      return Invalid(
          "the data has no array %s; the model needs %s, and the data has %s",
          Quote(name), absl::StrJoin(uses_, ", ", quoted),
          arrays_.empty() ? "none" : absl::StrJoin(arrays_, ", ", quoted));
    }
    const Tensor& array = found->second;
    if (array.values.empty()) {
      return Invalid("array %s has no rows: its shape is %s", Quote(name),
                     ShapeText(array.shape));
    }
    return CheckEach(
        name, array, [](float x) { return std::isfinite(x); },
        "finite float32 numbers");
  }

  absl::Status FindLeadingAxes(const Port& port) {
    const Shape& row = plan_.graph->shape(port.value);
    const Shape& shape = arrays_[port.name].shape;
    const bool recurrent = plan_.state_size() > 0;
    int64_t count = std::ssize(shape) - std::ssize(row);
    // A last axis of 1 may be left out.
    if (!row.empty() && row.back() == 1 && count == (recurrent ? 1 : 0))
      ++count;
    if (count != 2 && (recurrent || count != 1)) {
      return Invalid(
          "array %s has shape %s, but it must be %s and then %s",
          Quote(port.name), ShapeText(shape),
          recurrent ? "[steps, sequences], as the model has state," : "[rows]",
          ShapeText(row));
    }
    leading_.assign(shape.begin(), shape.begin() + count);
    data_.steps_ = recurrent ? leading_[0] : 1;
    data_.sequences_ = ElementCount(leading_) / data_.steps_;
    return absl::OkStatus();
  }

  bool Fits(const Tensor& array, const Shape& row) const {
    const Shape shape = Concatenated(leading_, row);
    return array.shape == shape || Concatenated(array.shape, {1}) == shape;
  }

  absl::Status Misfit(const std::string& name, const Shape& row) {
    return Invalid("array %s has shape %s where %s is needed", Quote(name),
                   ShapeText(arrays_[name].shape),
                   ShapeText(Concatenated(leading_, row)));
  }

  absl::Status Add(const std::string& name, const Shape& row, int64_t classes) {
    Tensor& array = arrays_[name];
    if (!Fits(array, row)) return Misfit(name, row);
    // An input and an output may share a name, and so an array.
    data_.tensors_.push_back(
        {Concatenated({data_.steps_, data_.sequences_}, row),
         --uses_[name] > 0 ? array.values : std::move(array.values)});
    data_.classes_.push_back(classes);
    return absl::OkStatus();
  }

  absl::Status AddClasses(const Loss::Target& target) {
    const Tensor& array = arrays_[target.name];
    Shape one_number = target.shape;
    const int64_t classes = std::exchange(one_number.back(), 1);
    if (Fits(array, one_number)) {
      RETURN_IF_ERROR(
          CheckWhole(target.name, array, 0, static_cast<float>(classes - 1)));
      return Add(target.name, one_number, classes);
    }
    if (!Fits(array, target.shape)) return Misfit(target.name, target.shape);
    RETURN_IF_ERROR(CheckEach(
        target.name, array, [](float p) { return p >= 0 && p <= 1; },
        "probabilities"));
    for (int64_t at = 0; at < std::ssize(array.values); at += classes) {
      const float* line = &array.values[at];
      const double sum = std::accumulate(line, line + classes, 0.0);
      if (sum == 0 || std::abs(sum - 1) < 0.02) continue;  // 0 is padding.
      return Invalid(
          "the probabilities in array %s from %s on add up to %g, not to 1",
          Quote(target.name), ShapeText(PositionOf(at, array.shape)), sum);
    }
    return Add(target.name, target.shape, 0);
  }

  // [T, N], filled with `absent` if there is no such array.
  absl::StatusOr<std::vector<float>> ReadPerRow(const std::string& name,
                                                float absent) {
    std::vector<float> values(data_.steps_ * data_.sequences_, absent);
    if (!arrays_.contains(name) || uses_.contains(name)) return values;
    const Tensor array = std::move(arrays_.extract(name).mapped());
    const bool weights = name == "weights";
    RETURN_IF_ERROR(
        weights ? CheckEach(
                      name, array,
                      [](float w) { return w >= 0 && std::isfinite(w); },
                      "finite numbers from 0 up")
                : CheckWhole(name, array, 0, 1));
    if (Fits(array, {1})) return array.values;
    if (!weights || array.shape != Shape{leading_.back()}) {
      return Invalid("array %s has shape %s where %s is needed", Quote(name),
                     ShapeText(array.shape), ShapeText(leading_));
    }
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = array.values[i % array.values.size()];
    return values;
  }

  absl::Status ReadResetsAndWeights() {
    ASSIGN_OR_RETURN(data_.resets_, ReadPerRow("resets", 0));
    ASSIGN_OR_RETURN(data_.weights_, ReadPerRow("weights", 1));
    ASSIGN_OR_RETURN(const std::vector<float> mask, ReadPerRow("mask", 1));
    for (size_t i = 0; i < mask.size(); ++i) data_.weights_[i] *= mask[i];
    if (data_.TotalWeight() > 0) return absl::OkStatus();
    return Invalid("'mask' and 'weights' leave no rows to train on");
  }

  // Those actions are samples, perhaps of a policy that had learned nothing
  // yet.
  absl::Status LeaveOutExploring(std::vector<std::string>& notices) {
    const std::string name = RowArrayName(*plan_.graph, "explored");
    ASSIGN_OR_RETURN(const std::vector<float> explored, ReadPerRow(name, 0));
    int64_t rows = 0;
    for (size_t i = 0; i < explored.size(); ++i) {
      if (explored[i] != 0 && std::exchange(data_.weights_[i], 0) > 0) ++rows;
    }
    if (rows == 0) return absl::OkStatus();
    if (data_.TotalWeight() == 0) {
      return Invalid(
          "every row is of an exploring step, whose action is only a sample; "
          "to imitate those all the same, remove the array %s",
          Quote(name));
    }
    notices.push_back(absl::StrFormat(
        "%d rows are of exploring steps, and are not imitated. To use them, "
        "remove the array %s.",
        rows, Quote(name)));
    return absl::OkStatus();
  }

  // Each column of a whole recording begins with a reset or a state.
  void NoteCutSequences(const Tensor& state_index,
                        std::vector<std::string>& notices) const {
    int64_t cut = 0;
    for (int64_t row = 0; row < data_.sequences_; ++row) {
      if (state_index.values[row] < 0 && data_.resets_[row] == 0 &&
          data_.weights_[row] > 0)
        ++cut;
    }
    if (cut == 0) return;
    notices.push_back(absl::StrFormat(
        "%d of the recording's sequences were cut in mid-episode, so they "
        "start from the wrong state. Cut it with `recording --since` instead.",
        cut));
  }

  absl::Status ReadGivenStates(std::vector<std::string>& notices) {
    const std::string index_name = RowArrayName(*plan_.graph, "state_index");
    if (plan_.state_size() == 0 || !arrays_.contains(index_name))
      return absl::OkStatus();
    if (!Fits(arrays_[index_name], {1})) return Misfit(index_name, {});
    const Tensor index = std::move(arrays_.extract(index_name).mapped());
    NoteCutSequences(index, notices);
    const std::string name = RowArrayName(*plan_.graph, "states");
    if (std::ranges::max(index.values) < 0) {
      arrays_.erase(name);
      arrays_.erase(RowArrayName(*plan_.graph, "state_sizes"));
      return absl::OkStatus();
    }

    if (!arrays_.contains(name) || arrays_[name].shape.size() != 2) {
      return Invalid(
          "array %s needs the recording's array %s, [states, values]; add it, "
          "or leave out both",
          Quote(index_name), Quote(name));
    }
    RETURN_IF_ERROR(CheckPresent(name));
    Tensor states = std::move(arrays_.extract(name).mapped());
    const int64_t count = states.shape[0];
    const int64_t width = states.shape[1];
    RETURN_IF_ERROR(
        CheckWhole(index_name, index, -1, static_cast<float>(count - 1)));
    std::vector<float> sizes(count, static_cast<float>(width));
    if (auto given =
            arrays_.extract(RowArrayName(*plan_.graph, "state_sizes"))) {
      RETURN_IF_ERROR(CheckWhole(given.key(), given.mapped(), 0,
                                 static_cast<float>(width)));
      sizes = std::move(given.mapped().values);
      if (std::ssize(sizes) != count) {
        return Invalid("array %s has %d values for %d states",
                       Quote(given.key()), sizes.size(), count);
      }
    }

    int64_t misfits = 0;
    data_.states_ = std::make_shared<const Tensor>(std::move(states));
    for (int64_t row = 0; row < data_.sequences_; ++row) {
      for (int64_t step = 0; step < data_.steps_; ++step) {
        const int64_t at = step * data_.sequences_ + row;
        const auto state = static_cast<int64_t>(index.values[at]);
        if (state < 0) continue;
        if (static_cast<int64_t>(sizes[state]) == plan_.state_size()) {
          data_.given_states_.push_back(
              {step, row,
               absl::MakeConstSpan(data_.states_->values)
                   .subspan(state * width, plan_.state_size())});
        } else {
          data_.resets_[at] = 1;
          ++misfits;
        }
      }
    }
    if (misfits == 0) return absl::OkStatus();
    notices.push_back(absl::StrFormat(
        "%d recorded states are of another model, so their sequences start "
        "from this model's initial state.",
        misfits));
    return absl::OkStatus();
  }

  // Serving refuses a step past a growing cache's end, but training would not.
  absl::Status CheckEpisodesFitTheCache() const {
    const std::optional<int64_t> most = StepsThatFillCache(*plan_.graph);
    if (!most) return absl::OkStatus();
    auto given = data_.given_states_.begin();
    for (int64_t row = 0; row < data_.sequences_; ++row) {
      float held = 0;
      for (int64_t step = 0; step < data_.steps_; ++step, ++held) {
        const int64_t at = step * data_.sequences_ + row;
        if (data_.resets_[at] != 0) held = 0;
        if (given != data_.given_states_.end() && given->row == row &&
            given->step == step)
          held = (given++)->values.back();
        if (held < static_cast<float>(*most) || data_.weights_[at] == 0)
          continue;
        return Invalid(
            "step %d of sequence %d is past the %d steps that fill the model's "
            "cache; mark each episode's start in an array 'resets', or upload "
            "the model again with a greater cache-length",
            step, row, *most);
      }
    }
    return absl::OkStatus();
  }

  Arrays arrays_;
  const Plan& plan_;
  std::map<std::string, int> uses_;  // By the ports that have not been read.
  Shape leading_;
  Dataset data_;
};

absl::StatusOr<Dataset> Dataset::From(Arrays arrays, const Plan& plan,
                                      const Loss& loss,
                                      std::vector<std::string>& notices) {
  return Reader(std::move(arrays), plan).Read(loss, notices);
}

double Dataset::TotalWeight() const {
  return std::accumulate(weights_.begin(), weights_.end(), 0.0);
}

Dataset Dataset::Take(absl::Span<const int64_t> sequences, int64_t first_step,
                      int64_t steps) const {
  Dataset part;
  part.steps_ = std::min(steps, steps_ - first_step);
  part.sequences_ = std::ssize(sequences);
  const auto gather = [&](const std::vector<float>& all) {
    const int64_t size = std::ssize(all) / (steps_ * sequences_);
    std::vector<float> some(part.steps_ * part.sequences_ * size);
    float* to = some.data();
    for (int64_t step = first_step; step < first_step + part.steps_; ++step) {
      for (const int64_t sequence : sequences) {
        to = std::copy_n(&all[(step * sequences_ + sequence) * size], size, to);
      }
    }
    return some;
  };
  part.resets_ = gather(resets_);
  part.weights_ = gather(weights_);
  part.states_ = states_;
  for (int64_t row = 0; row < part.sequences_; ++row) {
    for (auto given = std::ranges::lower_bound(given_states_, sequences[row],
                                               {}, &GivenState::row);
         given != given_states_.end() && given->row == sequences[row];
         ++given) {
      const int64_t step = given->step - first_step;
      if (step >= 0 && step < part.steps_)
        part.given_states_.push_back({step, row, given->values});
    }
  }
  part.classes_.resize(classes_.size());
  for (size_t i = 0; i < tensors_.size(); ++i) {
    Tensor& tensor = part.tensors_.emplace_back(
        Tensor{tensors_[i].shape, gather(tensors_[i].values)});
    tensor.shape[0] = part.steps_;
    tensor.shape[1] = part.sequences_;
    if (classes_[i] == 0) continue;
    tensor.shape.back() = classes_[i];
    const std::vector<float> numbers =
        std::exchange(tensor, Tensor::Filled(tensor.shape, 0)).values;
    for (int64_t line = 0; line < std::ssize(numbers); ++line) {
      tensor.values[line * classes_[i] + static_cast<int64_t>(numbers[line])] =
          1;
    }
  }
  return part;
}

}  // namespace reflexd
