// The grammar, and what is refused.
#include "einsum/reference.hpp"

namespace tolva::testing {
namespace {

bool mentions(const std::string& message, const char* part) {
  return message.find(part) != std::string::npos;
}

std::vector<TensorView> with_shapes(const std::vector<Dims>& shapes) {
  std::vector<TensorView> views;
  for (const Dims& shape : shapes) views.push_back(view<float>(nullptr, shape));
  return views;
}

Dims shape_of(const char* equation, const std::vector<Dims>& shapes) {
  return einsum_shape(equation, with_shapes(shapes));
}

std::string refusal_of(const char* equation, const std::vector<Dims>& shapes,
                       const EinsumOptions& options = {}) {
  return refusal<ValueError>([&] { Plan(equation, with_shapes(shapes), options); });
}

TEST(Equation, AnImplicitOutputIsTheEllipsisAndThenSingleLabelsInOrder) {
  EXPECT_EQ(shape_of("ba", {{2, 3}}), (Dims{3, 2}));
  EXPECT_EQ(shape_of("aB", {{2, 3}}), (Dims{3, 2}));
  EXPECT_EQ(shape_of("ii", {{2, 2}}), Dims{});
  EXPECT_EQ(shape_of("k...j,j", {{2, 3, 4, 5}, {5}}), (Dims{3, 4, 2}));
  EXPECT_EQ(shape_of("", {{}}), Dims{});
  EXPECT_EQ(shape_of(",i", {{}, {4}}), Dims{4});
}

TEST(Equation, EllipsesAndExtentsOfOneBroadcast) {
  EXPECT_EQ(shape_of("...i,...i->...", {{5, 1, 3}, {4, 3}}), (Dims{5, 4}));
  EXPECT_EQ(shape_of("t...i,ti->t...", {{10, 2}, {1, 2}}), Dims{10});
  EXPECT_EQ(shape_of("i...->i", {{3, 4, 5}}), Dims{3});
  EXPECT_EQ(shape_of("ij->...ji", {{3, 4}}), (Dims{4, 3}));
  EXPECT_EQ(shape_of("i,i->i", {{1}, {0}}), Dims{0});
  EXPECT_EQ(shape_of("A...,B->...AB", {{2, 3, 4}, {5}}), (Dims{3, 4, 2, 5}));
}

TEST(Equation, TakesLettersAndSpacesOfAnyScript) {
  EXPECT_EQ(shape_of("\ufeffα中,\u00a0中𝑥\t->\u3000𝑥 α\r\n", {{2, 3}, {3, 4}}), (Dims{4, 2}));
  EXPECT_PRED2(mentions, refusal_of("α,α", {{2}, {3}}),
               "label 'α' has extent 2 in operand 0 but 3 in operand 1");
}

TEST(Equation, ResolvingLeavesNoEllipsisAndChangesNoMeaning) {
  const Equation resolved = Equation("A...,...B").resolve(std::array{3, 2});
  EXPECT_EQ(resolved.inputs, (std::vector<std::vector<Label>>{{'A', 'C', 'D'}, {'D', 'B'}}));
  EXPECT_EQ(resolved.output, (std::vector<Label>{'C', 'D', 'A', 'B'}));
}

TEST(Equation, FaultsInTheTextComeWithTheirPosition) {
  EXPECT_PRED2(mentions, refusal_of("αβ→βα", {}), "found '→' (U+2192) at position 2");
  EXPECT_PRED2(mentions, refusal_of("i1", {}), "found '1' (U+0031) at position 1");
  EXPECT_PRED2(mentions, refusal_of("i..j", {}), "'.' must be part of '...' at position 1");
  EXPECT_PRED2(mentions, refusal_of("...i...", {}), "second '...' at position 4");
  EXPECT_PRED2(mentions, refusal_of("i-", {}), "'-' must be part of '->' at position 1");
  EXPECT_PRED2(mentions, refusal_of("i->i->i", {}), "second '->' at position 4");
  EXPECT_PRED2(mentions, refusal_of("i->i,i", {}), "',' at position 4");
  for (const char* text : {"i\xff", "i\xce", "i\xc1\xa9", "i\xed\xa0\x80"}) {
    EXPECT_PRED2(mentions, refusal_of(text, {}), "UTF-8 but is not at position 1");
  }
}

TEST(Equation, OperandsMustMatch) {
  EXPECT_PRED2(mentions, refusal_of("i,j", {{2}}), "terms for 2 operands but the call has 1");
  EXPECT_PRED2(mentions, refusal_of("ij", {{2}}), "operand 0 has 1 mode but the equation gives it 2 labels");
  EXPECT_PRED2(mentions, refusal_of("i->j", {{2}}), "output label 'j' is in no operand");
  EXPECT_PRED2(mentions, refusal_of("ii", {{1, 3}}), "repeated in operand 0 with extents 1 and 3");
  EXPECT_PRED2(mentions, refusal_of("...,...", {{2}, {3}}), "a mode of the ellipsis has extent 2");
  EXPECT_PRED2(mentions, refusal_of("...", {Dims(65, 1)}), "64 modes but operand 0 has 65");
  EXPECT_PRED2(mentions, refusal_of("...,i", {Dims(64, 1), {1}}), "64 modes but the result has 65");
  EXPECT_PRED2(mentions, refusal_of(std::string(10000, ',').c_str(), std::vector<Dims>(10001)),
               "10000 operands");
  const Dims huge = {std::int64_t{1} << 40};
  EXPECT_THROW(shape_of("i,j", {huge, huge}), MemoryError);
}

TEST(Equation, PathsAreChecked) {
  const auto refusal_of_path = [](Path path) { return refusal_of("a,a,a", {{2}, {2}, {2}}, {.path = path}); };
  EXPECT_PRED2(mentions, refusal_of_path({{0, 1}}), "leaves 2");
  EXPECT_PRED2(mentions, refusal_of_path({{0, 1}, {1, 2}}),
               "entry 1 of the path must name positions from 0 to 1");
  EXPECT_PRED2(mentions, refusal_of_path({{-1, 1}}), "but has -1");
  EXPECT_PRED2(mentions, refusal_of_path({{1, 1}}), "position 1 twice");
  EXPECT_PRED2(mentions, refusal_of_path({{}, {0, 1, 2}}), "entry 0 of the path is empty");
}

TEST(Equation, ARefusedCallLeavesOutAsItWas) {
  const std::vector<int> x(4, 1);
  const std::vector<double> real(4, 1);
  std::vector<int> out(4, 7);
  const TensorView matrix = view(x.data(), {2, 2});
  const TensorView result = view(out.data(), {2, 2});
  const std::array three = {matrix, matrix, matrix};
  const char* const chain = "ij,jk,kl";
  EXPECT_THROW(einsum(chain, three, result, 0.5), TypeError);
  EXPECT_THROW(einsum(chain, three, result, 1, std::complex<double>(0, 1)), TypeError);
  EXPECT_THROW(einsum(chain, three, result, 1, 0, {.dtype = DType::boolean}), TypeError);
  EXPECT_THROW(einsum(chain, three, result, 1, 0, {.memory_limit = 1}), MemoryError);
  EXPECT_THROW(einsum(chain, three, result, 1, 0, {}, {.workspace = out.data(), .workspace_bytes = 1}),
               ValueError);
  EXPECT_THROW(einsum(chain, three, view(out.data(), {4})), ValueError);
  EXPECT_THROW(einsum(chain, three, view(out.data(), {2, 2}, {1, 1})), ValueError);
  EXPECT_THROW(einsum(chain, std::array{matrix, matrix, view(real.data(), {2, 2})}, result), TypeError);
  EXPECT_THROW(einsum(chain, std::array{matrix, matrix, view<int>(nullptr, {2, 2})}, result), ValueError);
  EXPECT_THROW(einsum(chain, std::array{matrix, matrix, view(x.data(), {2, 2}, Device::cuda())}, result),
               ValueError);
  EXPECT_THROW(Plan(chain, three).run(std::array{matrix, matrix, view(x.data(), {2, 1})}, result),
               ValueError);
  EXPECT_EQ(out, std::vector<int>(4, 7));
}

}  // namespace
}  // namespace tolva::testing
