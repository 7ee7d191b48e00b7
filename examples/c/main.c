// One call from each of tolva's four families, and an error.
#include <stdio.h>
#include <stdlib.h>
#include <tolva.h>

static void check(tolva_status status) {
  if (status == TOLVA_SUCCESS) return;
  fprintf(stderr, "%s\n", tolva_last_error());
  exit(EXIT_FAILURE);
}

static tolva_tensor row_major(void* data, tolva_dtype dtype, int32_t rank, const int64_t* shape) {
  return (tolva_tensor){.data = data, .dtype = dtype, .rank = rank, .shape = shape};
}

int main(void) {
  const int64_t wide[] = {2, 3}, square[] = {2, 2}, two[] = {2}, three[] = {3};
  double a_values[] = {1, 2, 0, 0, 1, 2}, g[4], w[2], y[2];
  const tolva_tensor a = row_major(a_values, TOLVA_FLOAT64, 2, wide);
  const tolva_tensor gram = row_major(g, TOLVA_FLOAT64, 2, square);
  const tolva_tensor values = row_major(w, TOLVA_FLOAT64, 1, two);
  const tolva_tensor result = row_major(y, TOLVA_FLOAT64, 1, two);

  const tolva_tensor operands[] = {a, a};
  const tolva_einsum_options options = {.size = sizeof options, .memory_limit = 1 << 20};
  check(tolva_einsum("ik,jk->ij", 2, operands, &gram, NULL, NULL, &options, NULL));
  printf("einsum: %g %g %g %g\n", g[0], g[1], g[2], g[3]);

  check(tolva_eigvalsh(&gram, &values, NULL, NULL));
  printf("eigvalsh: %g %g\n", w[0], w[1]);

  const char* inputs[] = {"x", "limit", NULL};
  const char* outputs[] = {"y", NULL};
  tolva_elementwise* kernel;
  check(tolva_elementwise_create("y = min(x * x, limit);", inputs, outputs, &kernel));
  const tolva_argument arguments[] = {{.tensor = &values}, {.value = 20}};
  check(tolva_elementwise_run(kernel, arguments, &result, TOLVA_DEFAULT_DTYPE, NULL));
  tolva_elementwise_destroy(kernel);
  printf("elementwise: %g %g\n", y[0], y[1]);

  double data[] = {10, 100};
  int32_t indices[] = {1, 0}, indptr[] = {0, 1, 2};
  const tolva_sparse_arrays csr = {row_major(data, TOLVA_FLOAT64, 1, two),
                                   row_major(indices, TOLVA_INT32, 1, two),
                                   row_major(indptr, TOLVA_INT32, 1, three)};
  tolva_sparse_matrix* matrix;
  check(tolva_sparse_create(&csr, 2, 2, NULL, &matrix));
  check(tolva_sparse_matmul(matrix, &values, &result, NULL, NULL));
  tolva_sparse_destroy(matrix);
  printf("sparse: %g %g\n", y[0], y[1]);

  if (tolva_einsum("ik,kj->ij", 2, operands, &gram, NULL, NULL, NULL, NULL) == TOLVA_VALUE_ERROR) {
    printf("refused: %s\n", tolva_last_error());
  }
  return EXIT_SUCCESS;
}
