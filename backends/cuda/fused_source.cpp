// Each instruction becomes a line, in the terms of tiles.h. For `z = relu(x + y)`:
//
//   const auto v0 = share.load<float, Access::packed>(walk.arrays[0]);
//   const auto v1 = share.load<float, Access::packed>(walk.arrays[1]);
//   const auto v2 = Row::map<float, float>([](auto... x) { return F<float>::add(x...); }, v0, v1);
//   const auto v3 = Row::map<float, float>([](auto... x) { return F<float>::relu(x...); }, v2);
//   share.store<float, Access::packed>(walk.arrays[2], v3);
#include "backends/cuda/fused_source.h"

#include "backends/api/dtypes.h"
#include "backends/base/format.h"
#include "backends/cuda/recording.h"

namespace shardgrad::detail::cuda {
namespace {

using Kind = Instruction::Kind;
using ArrayKind = FusedForm::Array::Kind;
constexpr uint8_t kNone = Instruction::kNone;
constexpr size_t kLongestName = 80;

const char* type_of(DType dtype) {
  constexpr std::array kTypes{"Boolean", "uint8_t",       "int32_t", "int64_t",
                              "__half",  "__nv_bfloat16", "float",   "double"};
  return kTypes.at(static_cast<size_t>(dtype));
}

const char* name_of(Formula formula) {
  constexpr std::array kNames{
#define FORMULA(name, ...) #name,
#include "backends/api/formulas.inc"
#undef FORMULA
  };
  return kNames.at(static_cast<size_t>(formula));
}

const char* name_of(Combine combine) {
  return std::array{"sum", "prod", "max", "min"}.at(static_cast<size_t>(combine));
}

class Writer {
 public:
  explicit Writer(const FusedForm& form) : form_(form) {
    for (size_t i = 0; i < form.program.size(); ++i) write(i, form.program[i]);
  }

  [[nodiscard]] KernelSource source() const {
    std::string text = detail::format(R"(#include "backends/cuda/tiles.h"
using namespace shardgrad::detail;
using namespace shardgrad::detail::cuda;
template <class T> using F = Formulas<Lane<T>>;
using Row = Share<{0}, {1}, {2}>;

extern "C" __global__ void __launch_bounds__(kBlockThreads)
{3}(Arguments<{0}, {4}> walk, Numbers<std::array<Number, {5}>> given) {{
const auto numbers = given.get();
)",
                                      form_.rank, form_.packs, form_.whole, name_,
                                      form_.arrays.size(), form_.numbers);
    if (form_.team > 0) {
      text += detail::format("const Tiles<{}, {}, {}> tiles(walk);\n", form_.team, form_.packs,
                             form_.whole);
    }
    text += before_ + "const auto run = [&](const Row& share) {\n" + loads_ + body_ + "};\n";
    text += form_.team > 0 ? "tiles.for_each(run);\n"
                           : detail::format("run(share_of_walk<{}>(walk));\n", form_.whole);
    return {name_, text + after_ + "}\n"};
  }

 private:
  void write(size_t i, const Instruction& line) {
    switch (line.kind) {
      case Kind::load:
        loads_ += detail::format("const auto v{} = {};\n", i, loaded(line.arrays[0]));
        return;
      case Kind::number:
        before_ +=
            detail::format("const auto v{} = Row::filled(cast<{}>(numbers[{}].as_{}));\n", i,
                           type_of(line.dtype), numbers_++, type_of(compute_type(line.dtype)));
        return;
      case Kind::formula:
        body_ += detail::format("const auto v{} = {};\n", i, mapped(line, line.dtype));
        return;
      case Kind::store:
        body_ += detail::format("share.store<{}>(walk.arrays[{}], v{});\n", access(line.arrays[0]),
                                line.arrays[0], line.operands[0]);
        return;
      case Kind::reduce: return reduce(i, line);
      case Kind::normalize: return normalize(i, line);
      case Kind::normalize_backward: return normalize_backward(i, line);
      case Kind::product: return;
    }
  }

  // The name is for profilers.
  void mention(std::string_view part) {
    if (part != "identity" && name_.size() < kLongestName) name_.append("_").append(part);
  }

  [[nodiscard]] std::string access(uint8_t array) const {
    const auto [dtype, kind] = form_.arrays[array];
    return detail::format(
        "{}, Access::{}", type_of(dtype),
        std::array{"packed", "repeated", "strided"}.at(static_cast<size_t>(kind)));
  }

  [[nodiscard]] std::string loaded(uint8_t array, const char* absent = "") const {
    if (array == kNone) return detail::format("Row::filled({})", absent);
    return detail::format("share.load<{}>(walk.arrays[{}])", access(array), array);
  }

  std::string mapped(const Instruction& line, DType result) {
    mention(name_of(line.formula));
    std::string text =
        detail::format("Row::map<{0}, {1}>([](auto... x) {{ return F<{1}>::{2}(x...); }}",
                       type_of(result), type_of(line.compute), name_of(line.formula));
    for (size_t i = 0; i < arity(line.formula); ++i)
      text += detail::format(", v{}", line.operands[i]);
    return text + ")";
  }

  void store_for_row(uint8_t array, const std::string& value) {
    if (array == kNone) return;
    body_ += detail::format("tiles.store_for_row<{}>(share, walk.arrays[{}], {});\n",
                            type_of(form_.arrays[array].dtype), array, value);
  }

  // Gives the name of running totals, which the kernel stores as it ends.
  std::string column_totals(uint8_t array, Combine combine, DType compute) {
    std::string name = detail::format("totals{}", totals_++);
    before_ += detail::format("auto {} = Row::filled(identity_of<{}>(Combine::{}));\n", name,
                              type_of(compute), name_of(combine));
    if (array == kNone) return name;
    after_ += detail::format("tiles.store_columns<{}, {}>(walk.arrays[{}], Combine::{}, {});\n",
                             type_of(form_.arrays[array].dtype), type_of(compute), array,
                             name_of(combine), name);
    return name;
  }

  void reduce(size_t i, const Instruction& line) {
    body_ += detail::format("const auto v{} = {};\n", i, mapped(line, line.compute));
    mention(name_of(line.combine));
    const uint8_t array = line.arrays[0];
    const char* type = type_of(line.compute);
    if (form_.arrays[array].kind == ArrayKind::row_totals) {
      return store_for_row(array, detail::format("tiles.combine_row<{}>(share, Combine::{}, v{})",
                                                 type, name_of(line.combine), i));
    }
    const std::string totals = column_totals(array, line.combine, line.compute);
    body_ += detail::format("share.accumulate<{}>(Combine::{}, {}, v{});\n", type,
                            name_of(line.combine), totals, i);
  }

  void normalize(size_t i, const Instruction& line) {
    mention("normalize");
    body_ += detail::format(
        "RowStatistics found;\nconst auto v{} = tiles.normalize<{}>(share, v{}, {}, {}, "
        "cast<float>(v{}[0][0]), {}, found);\n",
        i, type_of(line.dtype), line.operands[0], loaded(line.arrays[0], "1.0F"),
        loaded(line.arrays[1], "0.0F"), line.operands[1], line.centered);
    store_for_row(line.arrays[2], "found.mean");
    store_for_row(line.arrays[3], "found.rstd");
  }

  void normalize_backward(size_t i, const Instruction& line) {
    mention("normalize_backward");
    const std::string weight_sum = column_totals(line.arrays[1], Combine::sum, DType::float32);
    const std::string bias_sum = column_totals(line.arrays[4], Combine::sum, DType::float32);
    loads_ += detail::format(
        "const auto gains = {};\nconst RowStatistics found{{{}[0][0], {}[0][0]}};\n",
        loaded(line.arrays[0], "1.0F"), loaded(line.centered ? line.arrays[2] : kNone, "0.0F"),
        loaded(line.arrays[3]));
    body_ += detail::format(
        "const auto v{} = tiles.normalize_backward<{}>(share, v{}, v{}, gains, found, {}, {}, "
        "{});\n",
        i, type_of(line.dtype), line.operands[0], line.operands[1], line.centered, weight_sum,
        bias_sum);
  }

  const FusedForm& form_;
  std::string name_ = "fused";
  // Loads come first, since the compiler cannot know that they may pass the stores.
  std::string before_, loads_, body_, after_;
  int numbers_ = 0, totals_ = 0;
};

}  // namespace

std::string FusedForm::key() const {
  std::string bytes = key_of(rank, numbers, team, packs, whole, program.size());
  for (const Instruction& line : program) {
    bytes += key_of(line.kind, line.dtype, line.compute, line.formula, line.combine, line.centered,
                    line.operands, line.arrays);
  }
  for (const Array& array : arrays) bytes += key_of(array.dtype, array.kind);
  return bytes;
}

KernelSource source_of(const FusedForm& form) { return Writer(form).source(); }

}  // namespace shardgrad::detail::cuda
