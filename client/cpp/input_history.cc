#include "client/cpp/input_history.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace reflexd::client {
namespace {

bool AreAlike(const KeptInput& a, const KeptInput& b) {
  const auto form = [](const KeptInput& input) {
    const PixelRange range = input.range.value_or(PixelRange());
    return std::tuple(input.values.size(), input.bytes.size(),
                      input.files.size(), input.bgr, range.black, range.white);
  };
  return form(a) == form(b) && a.shape == b.shape;
}

}  // namespace

std::vector<Input> Borrow(const KeptInputs& kept) {
  std::vector<Input> inputs;
  inputs.reserve(kept.size());
  for (const KeptInput& input : kept) {
    inputs.push_back(
        {input.name,
         input.values,
         input.bytes,
         input.shape,
         {{input.files.begin(), input.files.end()}, input.bgr, input.range}});
  }
  return inputs;
}

void InputHistory::Add(const std::vector<Input>& inputs, int64_t ticks) {
  const auto kept = std::make_shared<KeptInputs>();
  for (const Input& input : inputs) {
    kept->push_back({input.name,
                     {input.values.begin(), input.values.end()},
                     {input.bytes.begin(), input.bytes.end()},
                     input.shape,
                     {},
                     input.frames.bgr,
                     input.frames.range});
    for (const absl::Span<const uint8_t> file : input.frames.files)
      kept->back().files.emplace_back(file.begin(), file.end());
  }
  const int64_t length = std::max<int64_t>(length_, 1);
  ticks_.insert(ticks_.end(), ticks_.empty() ? length : ticks, kept);
  ticks_.back() = kept;
  while (std::ssize(ticks_) > length) ticks_.pop_front();
}

absl::StatusOr<KeptInputs> InputHistory::Join() const {
  if (length_ == 0) return *ticks_.back();
  KeptInputs all;
  for (const KeptInput& newest : *ticks_.back()) {
    KeptInput& joined = all.emplace_back(KeptInput{
        .name = newest.name, .bgr = newest.bgr, .range = newest.range});
    if (!newest.shape.empty()) {
      joined.shape = newest.shape;
      joined.shape.insert(joined.shape.begin(), std::ssize(ticks_));
    }
    for (const auto& tick : ticks_) {
      const auto part = std::ranges::find(*tick, newest.name, &KeptInput::name);
      if (part == tick->end() || !AreAlike(*part, newest)) {
        return absl::InvalidArgumentError(
            absl::StrCat("input '", newest.name,
                         "' differs in size, shape, channel order or range "
                         "from tick to tick; give the same inputs"));
      }
      joined.values.insert(joined.values.end(), part->values.begin(),
                           part->values.end());
      joined.bytes.insert(joined.bytes.end(), part->bytes.begin(),
                          part->bytes.end());
      joined.files.insert(joined.files.end(), part->files.begin(),
                          part->files.end());
    }
  }
  return all;
}

}  // namespace reflexd::client
