// Inputs that stay bytes, below the RPC layer.

#include <cmath>

#include "core/base/random.h"
#include "server/sessions/fingerprint.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

InputValues BytesOf(const std::vector<uint8_t>& bytes) {
  return InputValues::OfBytes(bytes.data(), bytes.size());
}

TEST(Pixels, BytesHaveTheFingerprintOfTheirFloats) {
  Random random(1);
  std::vector<uint8_t> bytes;
  std::vector<float> floats;
  // XXH3 changes its method at several lengths, and bytes go in pieces.
  for (const size_t size :
       {1, 4, 5, 33, 60, 61, 64, 65, 256, 257, 2048, 2049, 2063, 4096, 9999}) {
    while (bytes.size() < size)
      floats.push_back(bytes.emplace_back(random.Below(256)));
    for (const uint64_t seed : {uint64_t{0}, random.Next()}) {
      EXPECT_EQ(Fingerprint::OfValues(BytesOf(bytes), seed),
                Fingerprint::Of(floats.data(), size * sizeof(float), seed))
          << size;
    }
  }
}

TEST(Pixels, OnlyWholeNumbersUpTo255BecomeBytes) {
  uint8_t byte = 0;
  for (const float value : {-1.0F, 0.5F, 254.5F, 256.0F, NAN, INFINITY})
    EXPECT_FALSE(InputValues(&value, 1).CopyAsBytesTo(&byte)) << value;
  const float largest = 255;
  EXPECT_TRUE(InputValues(&largest, 1).CopyAsBytesTo(&byte));
  EXPECT_EQ(byte, 255);
}

}  // namespace
}  // namespace reflexd
