#pragma once

// The emulated device's addresses. One names a region and an offset in it, and
// lies where the host maps nothing: the host crashes if it follows one, and the
// device can tell a host pointer from its own.

#include <cstdint>

namespace reflexd::emulator {

enum class Space { kUnused, kDevice, kMapped, kShared };

// Who last wrote a word.
struct Stamp {
  uint32_t launch;
  uint32_t block;
  uint32_t interval;  // The barriers that the block had passed.
  int32_t thread;
};

struct Region {
  Space space;
  int64_t bytes;
  char* data;
  Stamp* stamps;  // One for every four bytes.
};

// Exactly `bytes`, filled with NaN. Thread-safe.
void* NewRegion(Space space, int64_t bytes);
void DeleteRegion(const void* address);

struct Place {
  const Region* region = nullptr;  // Null unless one region holds it all.
  int64_t offset = 0;

  char* data() const { return region->data + offset; }
};

Place Locate(const void* address, int64_t bytes);

// Whether it has the form of a device address, valid or not.
bool IsDeviceAddress(const void* address);

}  // namespace reflexd::emulator
