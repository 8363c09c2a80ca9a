#include "tests/support/tensors.h"

using namespace ::testing;

TEST_CASE("einsum needs room for a diagonal, and not for the square around it") {
  constexpr int64_t kSide = 3000;
  const Tensor rows = expand(arange(kSide), {kSide, kSide});
  reset_peak_memory(cpu());
  const int64_t before = memory_stats(cpu()).live_bytes;
  CHECK_EQ(einsum("ii", {rows}).item<int64_t>(), kSide * (kSide - 1) / 2);
  CHECK_VALUES(einsum("iij->i", {zeros({kSide, kSide, 0})}), Numbers(kSide));
  CHECK_LE(memory_stats(cpu()).peak_bytes - before, 64 * kSide);
}

TEST_CASE("einsum takes equations up to its limits, and refuses those past them") {
  std::string equation = "i";
  while (equation.size() < 4095) equation += ",i";
  const Tensors operands(2048, floats({1, -1}));
  CHECK_VALUES(einsum(equation + " ", operands), Numbers{2});
  CHECK_ERROR(ValueError, einsum(equation + "->", operands), "at most 4096 characters");
  const Tensor nine = ones(std::vector<int64_t>(9, 1));
  CHECK_ERROR(ValueError, einsum("abcdefghi,ABCDEFGHI", {nine, nine}), "at most 16 dimensions");
}
