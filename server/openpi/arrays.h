#pragma once

// NumPy's arrays and scalars as openpi packs them, and Python's plain numbers.

#include <msgpack/object.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "server/models/inputs.h"

namespace reflexd::openpi {

// The bytes of a str or a bin. Empty for anything else.
absl::string_view TextOf(const msgpack::object& value);
// Null if `map` is no map or lacks the key.
const msgpack::object* MemberOf(const msgpack::object& map,
                                absl::string_view key);
// Whether it is one of the maps that stand for NumPy's values.
bool IsNumpy(const msgpack::object& value);

// Reads an array, a number or nested lists of numbers. Apart from leading axes
// of 1, it must have `shape`. The result has no name, and borrows from all
// three arguments.
absl::StatusOr<InputTensor> ReadArray(const msgpack::object& value,
                                      const Shape& shape,
                                      std::vector<float>& unpacked);

}  // namespace reflexd::openpi
