#include "ampguard/io/safetensors.h"

#include <torch/torch.h>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

class Safetensors : public ::testing::Test {
 protected:
  // Writes a file as the format's specification lays it out.
  fs::path file_of(const std::string& header, const std::string& data, const std::string& name = "made") const {
    const uint64_t length = header.size();
    std::ofstream(scratch / name, std::ios::binary).write(reinterpret_cast<const char*>(&length), sizeof(length))
        << header << data;
    return scratch / name;
  }
  std::string refusal_of(const std::string& header, const std::string& data) const {
    return error_from([&] { read_safetensors(file_of(header, data)); });
  }
  fs::path index_of(const std::string& text) const {
    std::ofstream(scratch / "model.safetensors.index.json", std::ios::binary) << text;
    return scratch / "model.safetensors.index.json";
  }

  Scratch scratch;
  fs::path from_python = kFromPython;
};

TEST_F(Safetensors, ReadsEveryTypeThatPythonWritesAndWritesItBack) {
  const NamedTensors read = read_safetensors(from_python / "types.safetensors");
  const at::Tensor values = torch::tensor({{1.0, 2.0}, {4.0, 8.0}});
  using Type = at::ScalarType;
  for (const auto& [name, type] : std::map<std::string, Type>{{"float64", Type::Double},
                                                              {"float32", Type::Float},
                                                              {"float16", Type::Half},
                                                              {"bfloat16", Type::BFloat16},
                                                              {"float8_e5m2", Type::Float8_e5m2},
                                                              {"float8_e4m3fn", Type::Float8_e4m3fn},
                                                              {"float8_e8m0fnu", Type::Float8_e8m0fnu},
                                                              {"int8", Type::Char},
                                                              {"int16", Type::Short},
                                                              {"int32", Type::Int},
                                                              {"int64", Type::Long},
                                                              {"uint8", Type::Byte},
                                                              {"uint16", Type::UInt16},
                                                              {"uint32", Type::UInt32},
                                                              {"uint64", Type::UInt64}}) {
    EXPECT_EQ(read[name].scalar_type(), type) << name;
    EXPECT_TENSORS(read[name].to(at::kFloat), values) << name;
  }
  EXPECT_TRUE(read["complex64"].equal(values.to(at::kComplexFloat)));
  EXPECT_TRUE(read["bool"].equal(values.to(at::kBool)));
  EXPECT_EQ(read["packed"].scalar_type(), Type::Float4_e2m1fn_x2);
  EXPECT_TENSORS(read["packed"].view(at::kByte), torch::tensor({{0x42, 0x76}}));
  EXPECT_TENSORS(read["größe"], torch::tensor(3));
  EXPECT_EQ(read["empty"].sizes(), (at::IntArrayRef{0, 3}));
  const Metadata metadata = {{"note", "a \"quoted\"\né"}};
  EXPECT_EQ(read_safetensors_metadata(from_python / "types.safetensors"), metadata);

  write_safetensors(scratch / "again", read, metadata);
  EXPECT_EQ(read_safetensors_metadata(scratch / "again"), (Metadata{{"format", "pt"}, *metadata.begin()}));
  EXPECT_THAT(contents_of(scratch / "again"), HasSubstr(R"("dtype":"F4","shape":[1,4])"));
  for (const auto& item : read_safetensors(scratch / "again")) {
    EXPECT_EQ(item->scalar_type(), read[item.key()].scalar_type());
    EXPECT_TENSORS(item->view(-1).view(at::kByte), read[item.key()].view(-1).view(at::kByte)) << item.key();
  }
  EXPECT_ERROR("read_safetensors() reads other files", read_checkpoint(scratch / "again"));
}

TEST_F(Safetensors, TakesWhatTheSpecificationAllows) {
  const NamedTensors read = read_safetensors(file_of(
      R"({"caf\u00e9": {"shape": [1], "data_offsets": [1, 3], "dtype": "I16"}, "__metadata__": {"n": 3, "l": [1]},
          "first": {"dtype": "F8_E4M3FNUZ", "shape": [], "data_offsets": [0, 1], "new_field": true},
          "six": {"dtype": "F6_E3M2", "shape": [2, 2], "data_offsets": [3, 6]},
          "odd": {"dtype": "F4", "shape": [2, 1], "data_offsets": [6, 7]}}   )",
      "\x40\x01\x02\x05\x06\x07\x09"));
  EXPECT_TENSORS(read["café"], torch::tensor({0x0201}));
  EXPECT_EQ(read["first"].to(at::kFloat).item<double>(), 1);
  EXPECT_TENSORS(read["six"], torch::tensor({5, 6, 7}));
  EXPECT_EQ(read["odd"].numel(), 1);
  EXPECT_EQ(read_safetensors_metadata(scratch / "made"), (Metadata{{"l", "[1]"}, {"n", "3"}}));
  EXPECT_TRUE(read_safetensors(file_of("{}", "")).is_empty());
  EXPECT_TRUE(read_safetensors(file_of(R"({"__metadata__": null})", "")).is_empty());
  EXPECT_TRUE(read_safetensors("lib/testing/saved/trainer_v1.safetensors").contains("model/weight"));
}

TEST_F(Safetensors, RefusesWhatTheSpecificationForbids) {
  const auto entry = [](const char* name, const char* shape, const char* offsets, const char* type = "U8") {
    return c10::str("\"", name, R"(": {"dtype": ")", type, R"(", "shape": )", shape, R"(, "data_offsets": )", offsets,
                    "}");
  };
  const std::string a = entry("a", "[1]", "[0, 1]");
  EXPECT_THAT(refusal_of("{" + a + "," + a + "}", "x"), HasSubstr(R"("a" twice)"));
  EXPECT_THAT(refusal_of("{" + a + "," + entry("b", "[1]", "[0, 1]") + "}", "x"), HasSubstr("gap or an overlap"));
  EXPECT_THAT(refusal_of("{" + entry("a", "[1]", "[1, 2]") + "}", "xx"), HasSubstr("gap or an overlap"));
  EXPECT_THAT(refusal_of("{" + a + "}", "xx"), HasSubstr("should hold 1 bytes of data, but holds 2"));
  EXPECT_THAT(refusal_of("{" + a + "}", ""), HasSubstr("truncated"));
  EXPECT_THAT(refusal_of("{" + entry("a", "[1]", "[0, 1]", "Q3") + "}", "x"), HasSubstr("'a' has the unknown type Q3"));
  EXPECT_THAT(refusal_of("{" + entry("a", "[3]", "[0, 2]", "F4") + "}", "xx"), HasSubstr("'a' disagree"));
  for (const char* shape : {"[-1]", "[1.0]", "1", "[0, 9223372036854775807, 9223372036854775807]"})
    EXPECT_THAT(refusal_of("{" + entry("a", shape, "[0, 0]") + "}", ""), HasSubstr("cannot read")) << shape;
  for (const char* header : {"[]", "", "{", "{\"caf\xE9\": 1}", R"({"a": 1})"})
    EXPECT_THAT(refusal_of(header, ""), HasSubstr("not that of a safetensors file")) << header;
  EXPECT_THAT(refusal_of(R"({"__metadata__": )" + std::string(100'000, '[') + std::string(100'000, ']') + "}", ""),
              HasSubstr("nested"));
  std::ofstream(scratch / "pointer") << "version https://git-lfs.github.com/spec/v1\n";
  EXPECT_ERROR("Git LFS pointer", read_safetensors(scratch / "pointer"));
  EXPECT_ERROR("zip archive", read_safetensors(from_python / "scripted.pt"));
  EXPECT_ERROR("is not UTF-8", write_safetensors(scratch / "bad", NamedTensors(), {{"caf\xE9", ""}}));
}

// These are the bytes that transformers' save_pretrained() writes, and its loader and accelerate's look for.
TEST_F(Safetensors, NamesItsFormatUnlessTheCallerHas) {
  write_safetensors(scratch / "plain", {{"a", torch::ones({1})}});
  EXPECT_THAT(contents_of(scratch / "plain"), HasSubstr(R"({"__metadata__":{"format":"pt"},)"));
  write_safetensors(scratch / "named", {{"a", torch::ones({1})}}, {{"format", "np"}});
  EXPECT_THAT(contents_of(scratch / "named"), HasSubstr(R"({"__metadata__":{"format":"np"},)"));
}

TEST_F(Safetensors, ReadsAModelThatIsSplitByAnIndex) {
  const NamedTensors all = read_safetensors(from_python / "bert");
  EXPECT_EQ(all.size(), 5 + (2 * 16) + 2);
  EXPECT_TENSORS(read_safetensors(from_python / "bert/model.safetensors.index.json"), all);
  EXPECT_ERROR("max_bytes is 3000", read_safetensors(from_python / "bert", {.max_bytes = 3000}));

  write_safetensors(scratch / "one", {{"a", torch::ones({1})}, {"b", torch::ones({1})}});
  write_safetensors(scratch / "twö", {{"b", torch::zeros({1})}});
  // The index is written as an editor on Windows saves it.
  EXPECT_TENSORS(
      read_safetensors(index_of("\xEF\xBB\xBF{\"weight_map\": {\r\n\"a\": \"./one\", \"b\": \"tw\\u00f6\"}}\r\n")),
      (NamedTensors{{"a", torch::ones({1})}, {"b", torch::zeros({1})}}));
  EXPECT_ERROR("'c' in one, which does not have it", read_safetensors(index_of(R"({"weight_map": {"c": "one"}})")));
  EXPECT_ERROR("three: there is no such file", read_safetensors(index_of(R"({"weight_map": {"a": "three"}})")));
  EXPECT_ERROR("outside its folder", read_safetensors(index_of(R"({"weight_map": {"a": "x/../../one"}})")));
  EXPECT_ERROR("not an index", read_safetensors(from_python / "bert/config.json"));
  EXPECT_ERROR("neither model.safetensors nor", read_safetensors(from_python));
}

TEST_F(Safetensors, AModelThatIsSplitOverFilesComesWholeOrNotAtAll) {
  write_safetensors(scratch / "model-00001-of-00002.safetensors", {{"a", torch::ones({1})}});
  write_safetensors(scratch / "model-00002-of-00002.safetensors", {{"b", torch::ones({1})}});
  const std::string first = R"({"weight_map": {"a": "model-00001-of-00002.safetensors")";
  EXPECT_ERROR("only 1 of the files model-*-of-00002", read_safetensors(index_of(first + "}}")));
  EXPECT_ERROR("weight_map is empty", read_safetensors(index_of(R"({"weight_map": {}})")));
  fs::copy_file(index_of(first + R"(, "b": "model-00002-of-00002.safetensors"}})"), scratch / "INDEX.JSON");
  EXPECT_EQ(read_safetensors(scratch / "INDEX.JSON").size(), 2);
  EXPECT_EQ(read_safetensors(scratch / "").size(), 2);
  write_safetensors(scratch / "model.safetensors", {{"a", torch::zeros({1})}});
  EXPECT_ERROR("may be stale", read_safetensors(scratch / ""));
}

}  // namespace
}  // namespace ampguard::testing
