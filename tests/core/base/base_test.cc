#include <filesystem>

#include "core/base/file.h"
#include "core/base/random.h"
#include "core/base/sha256.h"
#include "core/base/text.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

TEST(Text, EscapesWhatCouldForgeALogLine) {
  EXPECT_EQ(Quote("größe 🤖"), "'größe 🤖'");
  EXPECT_EQ(Printable("a\nb\x1b[0m\x7f"), R"(a\x0ab\x1b[0m\x7f)");
  EXPECT_EQ(Printable("\xc2\x9b\xff"), R"(\xc2\x9b\xff)");
  EXPECT_EQ(Quote(std::string(300, 'a')), "'" + std::string(256, 'a') + "...'");
}

TEST(Text, KnowsMalformedUtf8) {
  EXPECT_TRUE(IsUtf8("a\n\xc3\xa9\xe2\x82\xac\xf4\x8f\xbf\xbf"));
  for (const char* bad : {"\x80", "\xc3", "\xc0\xaf", "\xe0\x80\xaf",
                          "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82z"}) {
    EXPECT_FALSE(IsUtf8(bad)) << Printable(bad);
  }
}

TEST(Text, AnyBytesBecomePrintableUtf8) {
  Random random(1);
  for (int i = 0; i < 500; ++i) {
    std::string bytes(random.Below(300), 0);
    for (char& c : bytes) c = static_cast<char>(random.Next());
    const std::string quoted = Quote(bytes);
    ASSERT_TRUE(IsUtf8(quoted));
    ASSERT_EQ(Printable(quoted), quoted);
  }
}

TEST(Text, FormatsSizes) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(1536), "1.5 KiB");
  EXPECT_EQ(FormatBytes(int64_t{2} << 30), "2.0 GiB");
}

TEST(File, ReplacesAndLeavesNothingBehind) {
  const TempDir dir;
  const std::string contents = std::string(100'000, '\0') + "end";
  const std::string path = dir.Write("file", "old");
  ASSERT_OK(WriteFile(path, contents));
  EXPECT_EQ(Must(ReadFile(path, std::ssize(contents))), contents);
  EXPECT_EQ(
      std::ranges::distance(std::filesystem::directory_iterator(dir.path())),
      1);
}

TEST(File, ErrorsNameThePath) {
  const TempDir dir;
  EXPECT_TRUE(IsError(ReadFile(dir.path() + "/absent", 1).status(),
                      absl::StatusCode::kNotFound, {"absent"}));
  EXPECT_TRUE(IsError(WriteFile(dir.path() + "/absent/file", ""),
                      absl::StatusCode::kNotFound, {"absent/file"}));
  EXPECT_THAT(std::string(ReadFile(dir.path(), 1 << 20).status().message()),
              testing::HasSubstr("directory"));
  EXPECT_TRUE(
      IsInvalid(ReadFile(dir.Write("big", "12345"), 4), {"big", "4 B"}));
  EXPECT_TRUE(IsInvalid(ReadFile("/dev/zero", 1 << 20), {"1.0 MiB"}));
}

TEST(Sha256, MatchesTheStandardsExample) {
  EXPECT_EQ(Sha256Hex("abc"),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST(Random, IsSplitMix64) { EXPECT_EQ(Random(0).Next(), 0xe220a8397b1dcdaf); }

}  // namespace
}  // namespace reflexd
