#pragma once

// Each takes any bytes, and returns whether they were accepted. It aborts if
// what was accepted breaks a promise.

#include "absl/strings/string_view.h"

namespace reflexd::fuzz {

bool NativeFile(absl::string_view bytes);
bool JsonFile(absl::string_view bytes);
bool TarFile(absl::string_view bytes);
bool OnnxFile(absl::string_view bytes);
bool NumpyFile(absl::string_view bytes);
bool CsvFile(absl::string_view bytes);
// A JPEG or a PNG for a port that is 34 pixels wide and 21 high.
bool Frame(absl::string_view bytes);
// A ReplayRecordingRequest, whose arrays are also read as demonstrations and as
// a dataset. It is accepted if it replays.
bool Recording(absl::string_view bytes);
// The records of a block of the experience log, after their decompression.
bool BlockOfSteps(absl::string_view bytes);

// A token without its checksum, which is added.
bool Token(absl::string_view bytes);
// Messages for a new server, parted by "\nNEXT\n". Each starts with a byte that
// picks its method.
bool Requests(absl::string_view bytes);
// What a client writes, parted as above: its hello, and then each time the
// beginning of its mailbox, from the label on.
bool SharedMemory(absl::string_view bytes);
// The messages of one connection in openpi's protocol, parted as above. The
// first is the path.
bool Openpi(absl::string_view bytes);

using Target = bool (*)(absl::string_view);

// By the name that campaign.py has for it. Null if there is none.
Target FindTarget(absl::string_view name);

void Require(bool holds, const char* promise);

}  // namespace reflexd::fuzz
