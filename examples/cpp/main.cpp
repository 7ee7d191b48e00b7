// One call from each of tolva's four families, and an error.
#include <array>
#include <cstdio>
#include <tolva/tolva.hpp>

int main() {
  double a_values[] = {1, 2, 0, 0, 1, 2}, g[4], w[2], y[2];
  const tolva::TensorView a = tolva::view(a_values, {2, 3}), gram = tolva::view(g, {2, 2});
  const tolva::TensorView values = tolva::view(w, {2}), result = tolva::view(y, {2});

  tolva::einsum("ik,jk->ij", std::array{a, a}, gram);
  std::printf("einsum: %g %g %g %g\n", g[0], g[1], g[2], g[3]);

  tolva::linalg::eigvalsh(gram, values);
  std::printf("eigvalsh: %g %g\n", w[0], w[1]);

  const tolva::Elementwise kernel("y = min(x * x, limit);", {"x", "limit"}, {"y"});
  kernel.run(std::vector<tolva::Argument>{values, 20.0}, std::array{result});
  std::printf("elementwise: %g %g\n", y[0], y[1]);

  const double data[] = {10, 100};
  const int indices[] = {1, 0}, indptr[] = {0, 1, 2};
  const tolva::sparse::Matrix matrix(
      {tolva::view(data, {2}), tolva::view(indices, {2}), tolva::view(indptr, {3})}, {2, 2});
  tolva::sparse::matmul(matrix, values, result);
  std::printf("sparse: %g %g\n", y[0], y[1]);

  try {
    tolva::einsum("ik,kj->ij", std::array{a, a}, gram);
  } catch (const tolva::ValueError& error) {
    std::printf("refused: %s\n", error.what());
  }
}
