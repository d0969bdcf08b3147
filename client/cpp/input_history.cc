#include "client/cpp/input_history.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace reflexd::client {

std::vector<Input> Borrow(const KeptInputs& kept) {
  std::vector<Input> inputs;
  inputs.reserve(kept.size());
  for (const KeptInput& input : kept)
    inputs.push_back({input.name, input.values, input.bytes, input.shape});
  return inputs;
}

void InputHistory::Add(const std::vector<Input>& inputs, int64_t ticks) {
  const auto kept = std::make_shared<KeptInputs>();
  for (const Input& input : inputs) {
    kept->push_back({input.name,
                     {input.values.begin(), input.values.end()},
                     {input.bytes.begin(), input.bytes.end()},
                     input.shape});
  }
  ticks_.insert(ticks_.end(), ticks, kept);
  ticks_.back() = kept;
  while (std::ssize(ticks_) > std::max<int64_t>(length_, 1)) ticks_.pop_front();
}

absl::StatusOr<KeptInputs> InputHistory::Join() const {
  if (length_ == 0) return *ticks_.back();
  KeptInputs all;
  for (const KeptInput& newest : *ticks_.back()) {
    KeptInput& joined = all.emplace_back(KeptInput{.name = newest.name});
    for (const auto& tick : ticks_) {
      const auto part = std::ranges::find(*tick, newest.name, &KeptInput::name);
      if (part == tick->end() || part->values.size() != newest.values.size() ||
          part->bytes.size() != newest.bytes.size()) {
        return absl::InvalidArgumentError(absl::StrCat(
            "input '", newest.name,
            "' differs in size from tick to tick; give the same inputs"));
      }
      joined.values.insert(joined.values.end(), part->values.begin(),
                           part->values.end());
      joined.bytes.insert(joined.bytes.end(), part->bytes.begin(),
                          part->bytes.end());
    }
  }
  return all;
}

}  // namespace reflexd::client
