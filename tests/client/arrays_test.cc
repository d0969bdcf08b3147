#include "client/arrays/arrays.h"

#include <cmath>

#include "client/arrays/moments.h"
#include "core/base/file.h"
#include "core/base/random.h"
#include "tests/support/testing.h"

namespace reflexd::arrays {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string Fixture(const std::string& name) {
  return Must(ReadFile(SourcePath("tests/client/data/" + name), 1 << 20));
}

std::vector<double> Values(const Array& array) {
  std::vector<double> values(array.size());
  array.Read(0, absl::MakeSpan(values));
  return values;
}

Array Only(const std::string& bytes, const CsvOptions& csv = {}) {
  return *Must(Must(Parse(bytes, {.csv = csv})).Find(""));
}

void ExpectRamp(const Array& array, double first, double step) {
  ASSERT_THAT(array.shape, ElementsAre(2, 3, 4));
  const std::vector<double> values = Values(array);
  for (int i = 0; i < 24; ++i) EXPECT_EQ(values[i], first + i * step) << i;
}

std::string Utf16(const std::u16string& text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST(NumPy, ReadsEveryTypeAndOrder) {
  const File file = Must(Parse(Fixture("types.npz")));
  EXPECT_EQ(file.arrays.size(), 22);
  for (const auto& [name, array] : file.arrays) {
    SCOPED_TRACE(name);
    if (name[0] == 'f') {
      ExpectRamp(Must(array), -2, 0.25);
    } else {
      ExpectRamp(Must(array), name[0] == 'i' ? -12 : 200, 1);
    }
  }
  ExpectRamp(Only(Fixture("fortran.npy")), -2, 0.25);
  ExpectRamp(Only(Fixture("version3.npy")), -2, 0.25);
}

TEST(NumPy, ABadArraySpoilsNoOther) {
  const File file = Must(Parse(Fixture("mixed.npz")));
  EXPECT_THAT(Values(*Must(file.Find("halves"))),
              ElementsAre(0x1p-24, 65504, -HUGE_VAL));
  EXPECT_THAT(Values(*Must(file.Find("größe"))), ElementsAre(1, 0));
  EXPECT_TRUE(IsInvalid(file.Find("objects"), {"'objects'", "pickled"}));
  EXPECT_TRUE(IsInvalid(file.Find("records"), {"structured"}));
  EXPECT_TRUE(IsInvalid(file.Find("complex"), {"'<c8'"}));
  EXPECT_TRUE(IsInvalid(file.Find(""), {"several", "'halves'", "--array"}));
  EXPECT_TRUE(IsInvalid(file.Find("obs"), {"no array 'obs'"}));
  EXPECT_TRUE(
      IsInvalid(ComputeMoments(*Must(file.Find("empty")), 2), {"no samples"}));
  EXPECT_TRUE(IsInvalid(Parse(Fixture("list.pickle")), {"pickle"}));
}

TEST(NumPy, RefusesEveryTruncationAndSurvivesDamage) {
  Random random(1);
  for (const char* name : {"fortran.npy", "samples.npz"}) {
    const std::string bytes = Fixture(name);
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_FALSE(Parse(bytes.substr(0, size)).ok()) << name << size;
    }
    for (int round = 0; round < 2000; ++round) {
      std::string damaged = bytes;
      damaged[random.Below(std::ssize(bytes))] =
          static_cast<char>(random.Next());
      for (const auto& [key, array] : Parse(damaged).value_or(File()).arrays) {
        if (!array.ok()) continue;
        int64_t size = 1;
        for (const int64_t extent : array->shape) size *= extent;
        EXPECT_EQ(std::ssize(Values(*array)), size);
      }
    }
  }
}

TEST(Moments, MatchNumPyAtALargeOffset) {
  const File file = Must(Parse(Fixture("samples.npz")));
  const std::vector<double> mean = Values(*Must(file.Find("mean")));
  const std::vector<double> variance = Values(*Must(file.Find("variance")));
  for (const char* name : {"samples.npy", "samples.txt"}) {
    const Moments moments = Must(ComputeMoments(Only(Fixture(name)), 2));
    EXPECT_EQ(moments.count, 20);
    for (const int i : {0, 1}) {
      EXPECT_NEAR(moments.mean[i] / mean[i], 1, 1e-14);
      EXPECT_NEAR(moments.variance[i] / variance[i], 1, 1e-12);
    }
  }
}

TEST(Moments, CheckTheShapeAndTheValues) {
  const Array constant = Only("0.1,1\n0.1,2\n0.1,3");
  EXPECT_THAT(Must(ComputeMoments(constant, 2)).variance, ElementsAre(0, 1));
  EXPECT_TRUE(IsInvalid(ComputeMoments(constant, 3),
                        {"have 2 values", "takes 3", "transpose"}));
  EXPECT_EQ(Must(ComputeMoments(Only(Fixture("fortran.npy")), 4)).count, 6);
  const File file = Must(Parse(Fixture("mixed.npz")));
  EXPECT_EQ(Must(ComputeMoments(*Must(file.Find("größe")), 1)).count, 2);
  EXPECT_EQ(Must(ComputeMoments(*Must(file.Find("größe")), 2)).count, 1);
  EXPECT_TRUE(IsInvalid(ComputeMoments(*Must(file.Find("halves")), 3),
                        {"[2]", "-inf"}));
}

TEST(Csv, ReadsFilesAsPeopleSaveThem) {
  for (const std::string& text : std::vector<std::string>{
           "1.5,-2\n3,0.25", "\uFEFFx,y\r\n1.5,-2\r\n\r\n3,0.25\r\n,\r\n",
           "1.5, -2\r+3,\t2.5E-1\r", "x;y\n1,5;-2\n3;0,25\n",
           "1.5;\u22122;\n3;.25;\n", "x\ty\n1,5\t-2\n3\t0,25\n",
           "  1.5   -2\n\t3 0.25  \n",
           "cart position  pole angle\n1,5 -2\n3 0,25\n",
           "# x,y\n1.5,-2\n# half \"way\n3,0.25\n",
           "\"x, \"\"m\"\"\",\"y\nrad\"\n\"1,5\",\"-2\"\n\"3\",\"0,25\"\n",
           ",x,y\n0,1.5,-2\n1,3,0.25\n", ",0,1\n0,1.5,-2\n1,3,0.25\n",
           ",x,y\n2024-01-01 10:00,1.5,-2\n2024-01-01 10:01,3,0.25\n",
           "\"\",\"x\",\"y\"\n\"1\",1.5,-2\n\"2\",3,0.25\n",
           "sep=;\nx;y\n1,5;-2\n3;0,25\n",
           "Run 7 of 9\n\nx,y\nm,rad\n1.5,-2\n3,0.25\n",
           "Ma\xdf|y\n1.5|-2\n3|0.25\n",
           Utf16(u"\uFEFF\U0001F916\ty\r\n1.5\t-2\r\n3\t0.25\r\n", false),
           Utf16(u"\uFEFF1.5,-2\n3,0.25", true)}) {
    SCOPED_TRACE(text);
    ASSERT_OK(Parse(text));
    EXPECT_THAT(Only(text).shape, ElementsAre(2, 2));
    EXPECT_THAT(Values(Only(text)), ElementsAre(1.5, -2, 3, 0.25));
  }
  EXPECT_THAT(Must(Parse(",x\n0,1.5")).notices,
              ElementsAre(HasSubstr("index")));
}

TEST(Csv, NamesTheLineAndColumnOfAFault) {
  for (const auto& [text, words] :
       std::vector<std::pair<std::string, std::string>>{
           {"x,y\n1,2\n\n3,NaN", "line 4, column 2 ('NaN')"},
           {"nan,nan\n1,2", "line 1, column 1"},
           {"1,2\n3,1e39", "line 2, column 2"},
           {"1,2\n3,four", "line 2, column 2 ('four')"},
           {"1,two\n3,4", "line 1, column 2"},
           {"1,2\n#N/A,4", "line 2, column 1"},
           {"1,2\n#DIV/0!,4", "line 2, column 1"},
           {"1,2\n,4", "line 2, column 1 ('') is empty"},
           {"1,2\n3,", "line 2, column 2 ('') is empty"},
           {"1,2\n3",
            "line 2, column 2: the row has 1 values but line 1 has 2"},
           {"x,y\n1,2,3", "line 2, column 3"},
           {"\"a\nb\",c\n1,\"2", "line 3, column 2: a quote"},
           {"1,5;2\n1.234;3", "one decimal mark"},
           {"x,y\n", "no row of numbers"},
           {"\n# nothing\n", "no samples"},
           {Utf16(u"1.5,-2\n3,0.25", false), "byte-order mark; save it"},
           {Utf16(u"\uFEFF1.5,-2", false) + "3", "not valid UTF-16 at byte 14"},
           {std::string("ab\0c", 4), "not .npy"}}) {
    EXPECT_TRUE(IsInvalid(Parse(text), {words})) << text;
  }
}

TEST(Csv, AsksWhenAFileIsAmbiguous) {
  const std::string pandas = "0,1\n5,6";
  EXPECT_TRUE(IsInvalid(Parse(pandas), {"--header"}));
  EXPECT_THAT(Values(Only(pandas, {.header = true})), ElementsAre(5, 6));
  EXPECT_THAT(Values(Only(pandas, {.header = false})), ElementsAre(0, 1, 5, 6));
  EXPECT_TRUE(IsInvalid(Parse("1,250\t7"), {"--decimal comma"}));
  EXPECT_TRUE(IsInvalid(Parse("1.250;7"), {"--decimal point"}));
  EXPECT_THAT(Values(Only("1,250\t7", {.decimal_mark = ','})),
              ElementsAre(1.25, 7));
  EXPECT_THAT(Values(Only("1,5\n2", {.decimal_mark = ','})),
              ElementsAre(1.5, 2));
}

TEST(Csv, ChoosesColumns) {
  const std::string log = "time,x,y-dot,note\n10:00,1,2,fine\n10:01,3,4,\n";
  EXPECT_THAT(Values(Only(log, {.columns = {"y-dot", "x"}})),
              ElementsAre(2, 1, 4, 3));
  EXPECT_THAT(Values(Only(log, {.columns = {"2-3"}})), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(Values(Only("a;b;c;1,5", {.columns = {"4"}})), ElementsAre(1.5));
  EXPECT_TRUE(IsInvalid(Parse(log), {"'10:00'", "--columns"}));
  EXPECT_TRUE(IsInvalid(Parse(log, {.csv = {.columns = {"z"}}}), {"'z'"}));
  EXPECT_TRUE(IsInvalid(Parse(log, {.csv = {.columns = {"2-5"}}}), {"1-4"}));
}

TEST(Csv, RandomTextIsRefusedOrRectangular) {
  constexpr absl::string_view kAlphabet = "0112.,,;\t \"\n\n\r#x-";
  Random random(2);
  int accepted = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string text(random.Below(14), ' ');
    for (char& c : text) c = kAlphabet[random.Below(kAlphabet.size())];
    if (!Parse(text).ok()) continue;
    ++accepted;
    const Array array = Only(text);
    ASSERT_GT(array.size(), 0) << text;
    ASSERT_EQ(array.size(), array.shape[0] * array.shape[1]) << text;
  }
  EXPECT_GT(accepted, 1000);
}

}  // namespace
}  // namespace reflexd::arrays
