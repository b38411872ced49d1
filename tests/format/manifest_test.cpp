#include "checkpoint/format/manifest.h"

#include "base/hash.h"
#include "format/support.h"

namespace farspan {
namespace {

using testing::HasSubstr;

// Version 1, after its first line. Every later release must read this text.
constexpr std::string_view kSampleBody = R"( "format": "farspan-checkpoint",
 "version": 1,
 "progress": {"step": 7, "updates": 6, "epoch": 1, "row": 3, "decay_steps": 9},
 "settings": {
  "data": "a \"b\"",
  "seed": "1"
 },
 "files": [
  {"name": "r0", "bytes": 92, "head_bytes": 64, "head_checksum": "ffffffffffffffff"}
 ],
 "assets": [
  {"name": "config.json", "bytes": 2, "head_bytes": 2, "head_checksum": "0000000000000001"}
 ],
 "pieces": [
  {"name": "w", "role": "weight", "shape": [4, 6], "corner": [0, 3], "extent": [4, 3], "begin": 2, "end": 8, "file": "r0", "offset": 64, "checksums": ["00000000000000ab"]},
  {"name": "s", "role": "moment2", "shape": [], "corner": [], "extent": [], "begin": 0, "end": 1, "file": "r0", "offset": 88, "checksums": ["00000000000000cd"]}
 ]
}
)";

Manifest sample_manifest() {
  return {{7, 6, 1, 3, 9},
          {{"data", "a \"b\""}, {"seed", "1"}},
          {{"r0", 92, 64, ~uint64_t{0}}},
          {{"config.json", 2, 2, 1}},
          {{"w", StateRole::kWeight, {{4, 6}, {0, 3}, {4, 3}, 2, 8}, "r0", 64, {0xab}},
           {"s", StateRole::kSecondMoment, Region::whole({}), "r0", 88, {0xcd}}}};
}

std::string sealed(std::string_view body) {
  return fmt::format("{{\"checksum\": \"{}\",\n{}", to_hex(hash_text(body)), body);
}

std::string sample_with(std::string_view old_text, std::string_view new_text) {
  std::string body(kSampleBody);
  return sealed(body.replace(body.find(old_text), old_text.size(), new_text));
}

std::string manifest_refusal(const std::string& text) {
  return refusal_of([&] { parse_manifest(text, "m.json"); });
}

TEST(Manifest, WritesAndReadsVersionOne) {
  const std::string text = sealed(kSampleBody);
  EXPECT_EQ(write_manifest(sample_manifest()), text);
  EXPECT_EQ(write_manifest(parse_manifest(text, "m.json")), text);
  EXPECT_TRUE(parse_manifest(write_manifest({}), "m.json").pieces.empty());
}

TEST(Manifest, EveryChangedByteIsDamage) {
  Manifest small = sample_manifest();
  small.assets.clear();
  small.pieces.pop_back();
  std::string text = write_manifest(small);
  for (char& byte : text) {
    const char original = byte;
    for (int change = 1; change < 256; ++change) {
      byte = static_cast<char>(original ^ change);
      ASSERT_TRUE(manifest_refusal(text).starts_with("m.json is damaged")) << text;
    }
    byte = original;
  }
}

TEST(Manifest, EveryOtherLengthIsDamage) {
  const std::string text = sealed(kSampleBody);
  for (size_t size = 0; size < text.size(); ++size) {
    ASSERT_THAT(manifest_refusal(text.substr(0, size)), HasSubstr("m.json is damaged"));
  }
  EXPECT_THAT(manifest_refusal(text + "\n"), HasSubstr("m.json is damaged"));
}

TEST(Manifest, ALaterVersionIsNotDamageWhateverItsFields) {
  EXPECT_THROW(parse_manifest(sealed(R"("format": "farspan-checkpoint", "version": 3})"), "m.json"),
               NewerVersionError);
}

TEST(Manifest, NamesEachFieldOutOfRange) {
  const std::vector<std::array<std::string_view, 3>> cases = {
      {"farspan-checkpoint", "other", R"("format" is not)"},
      {R"("version": 1)", R"("version": 0)", R"("version" is 0)"},
      {R"("updates": 6)", R"("updates": 8)", R"("updates" is 8)"},
      {R"("row": 3)", R"("row": -3)", R"("row" is -3)"},
      {R"("seed")", R"("data")", R"(the key "data" twice)"},
      {"config.json", "../config.json", "no path"},
      {"config.json", "r0", "repeats the name"},
      {R"("head_bytes": 64)", R"("head_bytes": 93)", R"("head_bytes" is 93)"},
      {R"("head_bytes": 2)", R"("head_bytes": 1)", "only a part"},
      {"moment2", "moment3", "not one of"},
      {R"("role": "moment2")", R"("format": "nf4", "role": "moment2")", "not one of fp32"},
      {R"("role": "moment2")", R"("format": "fp8", "role": "moment2")", "outside the data"},
      {"[0, 3]", "[0, 4]", "outside its shape"},
      {"[0, 3]", "[0]", "outside its shape"},
      {R"("end": 8)", R"("end": 13)", R"("end" is 13)"},
      {R"("begin": 2)", R"("begin": 9)", R"("begin" is 9)"},
      {R"("file": "r0")", R"("file": "config.json")", "unlisted file"},
      {R"("offset": 64)", R"("offset": 60)", "outside the data"},
      {R"("offset": 88)", R"("offset": 89)", "outside the data"},
      {R"(["00000000000000ab"])", "[]", "0 checksums, but 6 values need 1"},
      {"00000000000000ab", "ab", "hexadecimal"},
      {R"("name": "s")", R"("name": "w")", "an earlier piece [4, 6]"},
  };
  for (const auto& [old_text, new_text, fault] : cases) {
    EXPECT_THAT(manifest_refusal(sample_with(old_text, new_text)), HasSubstr(std::string(fault)));
  }
}

TEST(Manifest, APieceHasAChecksumForEachStartedRun) {
  for (const auto& [count, checksums] :
       std::map<int64_t, size_t>{{0, 0}, {kChecksumValues, 1}, {kChecksumValues + 1, 2}}) {
    Manifest manifest{.files = {{"r0", 4 * count}}};
    manifest.pieces = {{"w", StateRole::kWeight, Region::whole({count}), "r0"}};
    manifest.pieces[0].checksums.resize(checksums);
    EXPECT_EQ(manifest_refusal(write_manifest(manifest)), "(accepted)");
    manifest.pieces[0].checksums.push_back(0);
    EXPECT_THAT(manifest_refusal(write_manifest(manifest)), HasSubstr("checksums"));
  }
}

}  // namespace
}  // namespace farspan
