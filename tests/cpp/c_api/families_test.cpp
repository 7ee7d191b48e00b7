// Each function passes each of its arguments on. The values are worked out by hand.
#include <cmath>
#include <complex>
#include <string>

#include "c_api/array.hpp"

namespace tolva::testing {
namespace {

const Array a({2, 3}, {1, 2, 3, 4, 5, 6});
const Array b({3, 2}, {1, 0, 0, 1, 2, -2});
const tolva_tensor pair[] = {a.tensor, b.tensor};
const Values product = {7, -4, 16, -7};

TEST(Einsum, Functions) {
  tolva_shape shape;
  EXPECT_OK(tolva_einsum_shape("ik,kj->kij", 2, pair, &shape));
  EXPECT_EQ(extents(shape), (Extents{3, 2, 2}));

  const Array out({2, 2});
  EXPECT_OK(tolva_einsum("ik,kj", 2, pair, out, nullptr, nullptr, nullptr, nullptr));
  EXPECT_TRUE(holds(out, product));
  const std::int32_t labels[] = {0, 9, 9, 1, 1, 0};
  const tolva_scalar alpha{0.5}, beta{2};
  EXPECT_OK(tolva_einsum_labeled(labels, 2, pair, out, &alpha, &beta, nullptr, nullptr));
  EXPECT_TRUE(holds(out, {17.5, 0, 30, -17.5}));

  const std::int32_t axes[] = {1, 0};
  EXPECT_OK(tolva_tensordot(a, b, 1, &axes[0], &axes[1], out, nullptr));
  EXPECT_TRUE(holds(out, product));
  const Array transposed({3, 2});
  EXPECT_OK(tolva_transpose(a, axes, transposed, nullptr));
  EXPECT_TRUE(holds(transposed, {1, 4, 2, 5, 3, 6}));
}

TEST(Einsum, StridesConjugatesAndIntegers) {
  std::complex<double> z[] = {{1, 2}, {9, 9}, {3, 4}}, sum;
  const std::int64_t two = 2, backwards = -2;
  const tolva_tensor in{&z[2], TOLVA_COMPLEX128, 1, &two, &backwards, {}, TOLVA_CONJUGATE};
  const tolva_tensor out{&sum, TOLVA_COMPLEX128};
  const tolva_scalar i{0, 1}, three{3};
  EXPECT_OK(tolva_einsum("i->", 1, &in, &out, &i, nullptr, nullptr, nullptr));
  EXPECT_EQ(sum, std::complex<double>(6, 4));

  std::int64_t large = (std::int64_t{1} << 60) + 1;
  const tolva_tensor number{&large, TOLVA_INT64};
  EXPECT_OK(tolva_einsum("", 1, &number, &number, &three, nullptr, nullptr, nullptr));
  EXPECT_EQ(large, (std::int64_t{3} << 60) + 3);
}

TEST(Einsum, Plans) {
  const std::int32_t path[] = {1, 2, TOLVA_END_OF_STEP, 0, 1, TOLVA_END_OF_STEP};
  const std::int32_t labels[] = {0, 1, 1, 2, 2, 3, 0, 3};
  const tolva_tensor chain[] = {a.tensor, b.tensor, a.tensor};
  OwnedPlan plan;
  {
    OwnedEpilogue relu;
    ASSERT_OK(tolva_epilogue_named("relu", &relu.handle));
    const tolva_einsum_options options{
        .size = sizeof options, .path = path, .path_length = 6, .epilogue = relu};
    ASSERT_OK(tolva_plan_create_labeled(labels, 3, chain, 2, &options, &plan.handle));
  }
  const Array out({2, 3});
  const tolva_scalar minus_one{-1};
  EXPECT_OK(tolva_plan_run(plan, 3, chain, out, &minus_one, nullptr, nullptr));
  EXPECT_TRUE(holds(out, {9, 6, 3, 12, 3, 0}));

  tolva_shape shape;
  tolva_dtype dtype = 0;
  double flops = 0;
  const std::int32_t* steps = nullptr;
  std::size_t length = 0;
  EXPECT_OK(tolva_plan_shape(plan, &shape));
  EXPECT_OK(tolva_plan_dtype(plan, &dtype));
  EXPECT_OK(tolva_plan_flops(plan, &flops));
  EXPECT_OK(tolva_plan_path(plan, &steps, &length));
  EXPECT_EQ(extents(shape), out.shape);
  EXPECT_EQ(dtype, TOLVA_FLOAT64);
  EXPECT_EQ(flops, 72);
  EXPECT_TRUE(std::equal(steps, steps + length, path, path + 6));

  EXPECT_OK(tolva_plan_describe(plan, nullptr, 0, &length));
  std::string text(length + 1, '?');
  EXPECT_OK(tolva_plan_describe(plan, text.data(), 5, nullptr));
  EXPECT_EQ(text.substr(4, 2), std::string("\0?", 2));
  EXPECT_OK(tolva_plan_describe(plan, text.data(), text.size(), nullptr));
  EXPECT_EQ(text.find('\0'), length);
}

TEST(Einsum, SlicesAndExponents) {
  const tolva_sliced_label label{'k', 2};
  const tolva_einsum_options options{.size = sizeof options, .sliced = &label, .sliced_count = 1};
  OwnedPlan plan;
  ASSERT_OK(tolva_plan_create("ik,kj", 2, pair, &options, &plan.handle));
  std::int64_t slices = 0;
  const tolva_sliced_label* sliced = nullptr;
  std::size_t count = 0;
  EXPECT_OK(tolva_plan_slices(plan, &slices));
  ASSERT_OK(tolva_plan_sliced(plan, &sliced, &count));
  EXPECT_EQ(slices, 2);
  EXPECT_TRUE(count == 1 && sliced->label == 'k' && sliced->block == 2);

  const Array out({2, 2}), exponent(Extents{});
  const tolva_slice_range first{0, 1, 1}, second{1, 2, 1}, beyond{1, 3, 1};
  const tolva_scalar one{1};
  double share = 0;
  tolva_set_progress_report([](double done, void* last) { *static_cast<double*>(last) = done; }, &share);
  EXPECT_OK(tolva_plan_run_slices(plan, &first, 2, pair, out, nullptr, nullptr, nullptr));
  tolva_set_progress_report(nullptr, nullptr);
  EXPECT_EQ(share, 1);
  EXPECT_TRUE(holds(out, {1, 2, 4, 5}));
  EXPECT_EQ(tolva_plan_run_slices(plan, &beyond, 2, pair, out, nullptr, nullptr, nullptr), TOLVA_VALUE_ERROR);
  EXPECT_OK(tolva_plan_run_slices(plan, &second, 2, pair, out, nullptr, &one, nullptr));
  EXPECT_TRUE(holds(out, product));

  EXPECT_OK(tolva_plan_run_stripped(plan, nullptr, 2, pair, out, exponent, nullptr));
  EXPECT_TRUE(holds(out, {0.7, -0.4, 1.6, -0.7}) && holds(exponent, {1}));
  EXPECT_OK(tolva_plan_run_stripped(plan, &first, 2, pair, out, exponent, nullptr));
  EXPECT_TRUE(holds(out, {1, 2, 4, 5}) && holds(exponent, {0}));
}

TEST(Kernels, Elementwise) {
  const char* inputs[] = {"x", "c", nullptr};
  const char* outputs[] = {"y", nullptr};
  OwnedKernel kernel, backward, tangent;
  ASSERT_OK(tolva_elementwise_create("y = c * x * x;", inputs, outputs, &kernel.handle));
  const Array x({3}, {1, 2, 3}), y({3});
  const tolva_argument arguments[] = {{x}, {.value = 0.5}, {.value = 2}};
  tolva_shape shape;
  EXPECT_OK(tolva_elementwise_shape(kernel, arguments, &shape));
  EXPECT_EQ(extents(shape), x.shape);
  EXPECT_OK(tolva_elementwise_run(kernel, arguments, y, TOLVA_DEFAULT_DTYPE, nullptr));
  EXPECT_TRUE(holds(y, {0.5, 2, 4.5}));

  const std::int32_t first[] = {1, 0}, second[] = {0, 1};
  ASSERT_OK(tolva_elementwise_backward(kernel, first, nullptr, &backward.handle));
  EXPECT_OK(tolva_elementwise_run(backward, arguments, y, TOLVA_FLOAT64, nullptr));
  EXPECT_TRUE(holds(y, {2, 4, 6}));
  ASSERT_OK(tolva_elementwise_tangent(kernel, second, &tangent.handle));
  EXPECT_OK(tolva_elementwise_run(tangent, arguments, y, TOLVA_FLOAT64, nullptr));
  EXPECT_TRUE(holds(y, {2, 8, 18}));

  OwnedEpilogue epilogue;
  ASSERT_OK(tolva_elementwise_bind(kernel, &arguments[2], &epilogue.handle));
  const tolva_einsum_options options{.size = sizeof options, .epilogue = epilogue};
  EXPECT_OK(tolva_einsum("ij->j", 1, a, y, nullptr, nullptr, &options, nullptr));
  EXPECT_TRUE(holds(y, {50, 98, 162}));

  std::string text(1 << 14, ' ');
  EXPECT_OK(tolva_elementwise_source(kernel, "cuda", TOLVA_FLOAT64, text.data(), text.size(), nullptr));
  EXPECT_NE(text.find("double"), std::string::npos);
}

TEST(Kernels, ShapesAfterAReduction) {
  const char *x[] = {"x", nullptr}, *y[] = {"y", nullptr}, *v[] = {"v", nullptr};
  OwnedKernel kernel;
  ASSERT_OK(tolva_elementwise_create("y = sum(x);", x, y, &kernel.handle));
  const Array rows({2, 3}, {1, 2, 3, 4, 5, 6}), wide({2, 3}), sums({2, 1}), last({3});
  const tolva_argument input{rows};
  tolva_shape shape;
  EXPECT_OK(tolva_elementwise_output_shape(kernel, &input, 0, &shape));
  EXPECT_EQ(extents(shape), sums.shape);
  EXPECT_EQ(tolva_elementwise_output_shape(kernel, &input, 1, &shape), TOLVA_VALUE_ERROR);
  EXPECT_EQ(tolva_elementwise_run(kernel, &input, wide, TOLVA_DEFAULT_DTYPE, nullptr), TOLVA_VALUE_ERROR);
  EXPECT_OK(tolva_elementwise_run(kernel, &input, sums, TOLVA_DEFAULT_DTYPE, nullptr));
  EXPECT_TRUE(holds(sums, {6, 15}));

  const tolva_scan_signature signature{sizeof signature, x, nullptr, v, y};
  OwnedScan scan;
  ASSERT_OK(tolva_scan_create("v += x; y = sum(v);", &signature, &scan.handle));
  const tolva_scan_arguments arguments{sizeof arguments, rows};
  EXPECT_OK(tolva_scan_output_shape(scan, &arguments, 0, &shape));
  EXPECT_EQ(extents(shape), sums.shape);
  EXPECT_OK(tolva_scan_state_shape(scan, &arguments, 0, &shape));
  EXPECT_EQ(extents(shape), last.shape);
}

TEST(Kernels, Scan) {
  const char *x[] = {"x", nullptr}, *c[] = {"c", nullptr}, *v[] = {"v", nullptr};
  const tolva_scan_signature signature{sizeof signature, x, c, v, v, 1};
  OwnedScan scan;
  ASSERT_OK(tolva_scan_create("v = c * v + x;", &signature, &scan.handle));
  const Array steps({3}, {1, 2, 3}), factor({}, {2}), every({3}), last({});
  const tolva_argument param{factor};
  const tolva_scan_arguments arguments{sizeof arguments, steps, &param};
  tolva_shape shape;
  EXPECT_OK(tolva_scan_shape(scan, &arguments, &shape));
  EXPECT_EQ(extents(shape), steps.shape);
  ASSERT_OK(tolva_scan_checkpoint_shape(scan, &arguments, &shape));
  const Array checkpoints(extents(shape));
  const tolva_scan_results results{sizeof results, every, last};
  EXPECT_OK(tolva_scan_run(scan, &arguments, &results, checkpoints, nullptr));
  EXPECT_TRUE(holds(every, {17, 8, 3}));
  EXPECT_TRUE(holds(last, {17}));

  const Array one({}, {1}), of_steps({3}), of_factor({});
  const tolva_tensor left_out{};
  const tolva_scan_results seeds{sizeof seeds, &left_out, one};
  const tolva_scan_gradients gradients{sizeof gradients, of_steps, of_factor};
  EXPECT_OK(tolva_scan_backward(scan, &arguments, checkpoints, &seeds, &gradients, nullptr));
  EXPECT_TRUE(holds(of_steps, {1, 2, 4}));
  EXPECT_TRUE(holds(of_factor, {14}));

  std::size_t length = 0;
  EXPECT_OK(tolva_scan_source(scan, "cpu", TOLVA_DEFAULT_DTYPE, nullptr, 0, &length));
  EXPECT_GT(length, 0U);
}

TEST(Kernels, ScanWithAnAxisAndLengths) {
  const char *x[] = {"x", nullptr}, *v[] = {"v", nullptr};
  tolva_scan_signature signature{sizeof signature, x, nullptr, v, v, 0, -1};
  OwnedScan scan;
  ASSERT_OK(tolva_scan_create("v += x;", &signature, &scan.handle));
  std::int32_t ends[] = {3, 1};
  const std::int64_t count = 2;
  const tolva_tensor lengths{ends, TOLVA_INT32, 1, &count};
  const Array steps({2, 3}, {1, 2, 3, 4, NAN, NAN}), every({2, 3}), last({2});
  tolva_scan_arguments arguments{.size = sizeof arguments, .inputs = steps, .lengths = &lengths};
  const tolva_scan_results results{sizeof results, every, last};
  EXPECT_OK(tolva_scan_run(scan, &arguments, &results, nullptr, nullptr));
  EXPECT_TRUE(holds(every, {1, 3, 6, 4, 0, 0}));
  EXPECT_TRUE(holds(last, {6, 4}));

  const Array seed({2}, {5, 7}), of_steps({2, 3}), of_state({});
  const tolva_scan_results seeds{sizeof seeds, nullptr, seed};
  const tolva_scan_gradients gradients{sizeof gradients, of_steps, nullptr, of_state};
  EXPECT_OK(tolva_scan_backward(scan, &arguments, nullptr, &seeds, &gradients, nullptr));
  EXPECT_TRUE(holds(of_steps, {5, 5, 5, 7, 0, 0}));
  EXPECT_TRUE(holds(of_state, {12}));

  ends[1] = 4;
  EXPECT_TRUE(
      fails(tolva_scan_run(scan, &arguments, &results, nullptr, nullptr), TOLVA_VALUE_ERROR, "but one is 4"));
  arguments.size = offsetof(tolva_scan_arguments, lengths);  // As from a program with an older header.
  EXPECT_OK(tolva_scan_run(scan, &arguments, &results, nullptr, nullptr));

  signature.axis = std::int64_t{1} << 32;
  OwnedScan other;
  EXPECT_TRUE(fails(tolva_scan_create("v += x;", &signature, &other.handle), TOLVA_VALUE_ERROR,
                    "axis must fit in 32 bits"));
}

TEST(Linalg, Eigh) {
  const Array h({2, 2}, {5, 4, 1, 5}), w({2}), v({2, 2}), gradient({2, 2}), top({2}, {0, 1});
  const tolva_eigh_options upper{.size = sizeof upper, .uplo = TOLVA_UPPER};
  EXPECT_OK(tolva_eigvalsh(h, w, &upper, nullptr));
  EXPECT_TRUE(holds(w, {1, 9}));
  EXPECT_OK(tolva_eigh(h, w, v, nullptr, nullptr));
  EXPECT_TRUE(holds(w, {4, 6}));
  EXPECT_OK(tolva_eigh_backward(w, v, top, nullptr, gradient, nullptr));
  EXPECT_TRUE(holds(gradient, {0.5, 0.5, 0.5, 0.5}));

  std::int32_t status = -1;
  const tolva_tensor info{&status, TOLVA_INT32};
  EXPECT_OK(tolva_eigh_ex(Array({2, 2}, {NAN, 0, 0, 1}), w, v, &info, nullptr, nullptr));
  EXPECT_EQ(status, TOLVA_INFO_NOT_FINITE);
}

TEST(Linalg, RepeatedValues) {
  Array identity({2, 2}, {1, 0, 0, 1}), ones({2}, {1, 1}), turn({2, 2}, {0, 1, 0, 0}),
      out({2, 2}, {7, 7, 7, 7});
  tolva_adjoint_options options{.size = sizeof options, .repeated = TOLVA_REPEATED_DROP};
  EXPECT_OK(tolva_eigh_backward(ones, identity, ones, turn, out, nullptr));
  EXPECT_TRUE(std::isnan(out.values[0]));
  EXPECT_OK(tolva_eigh_backward_with(ones, identity, ones, turn, out, &options, nullptr));
  EXPECT_EQ(out.values, identity.values);
  EXPECT_OK(tolva_svd_backward_with(identity, identity, ones, identity, turn, nullptr, nullptr, out, &options,
                                    nullptr));
  EXPECT_EQ(out.values[1], 0.25);
  options.repeated = 2;
  EXPECT_EQ(tolva_eigh_backward_with(ones, identity, ones, turn, out, &options, nullptr), TOLVA_VALUE_ERROR);
}

TEST(Linalg, SvdAndPolar) {
  const Array m({3, 2}, {0, -2, 3, 0, 0, 0}), u({3, 2}), s({2}), vh({2, 2}), out({3, 2});
  const tolva_svd_options thin{.size = sizeof thin, .thin = 1}, largest{.size = sizeof largest, .rank = 1};
  tolva_shape shapes[3];
  EXPECT_OK(tolva_svd_shapes(m, nullptr, &shapes[0], &shapes[1], &shapes[2]));
  EXPECT_EQ(extents(shapes[0]), (Extents{3, 3}));
  EXPECT_EQ(extents(shapes[1]), (Extents{2}));
  EXPECT_EQ(extents(shapes[2]), (Extents{2, 2}));
  const Array top({1});
  EXPECT_OK(tolva_svdvals(m, top, &largest, nullptr));
  EXPECT_TRUE(holds(top, {3}));
  EXPECT_OK(tolva_svd(m, u, s, vh, &thin, nullptr));
  EXPECT_TRUE(holds(s, {3, 2}));
  EXPECT_OK(tolva_svd_backward(m, u, s, vh, nullptr, Array({2}, {5, 7}), nullptr, out, nullptr));
  EXPECT_TRUE(holds(out, {0, -7, 5, 0, 0, 0}));
  std::int32_t status = -1;
  const tolva_tensor info{&status, TOLVA_INT32};
  EXPECT_OK(tolva_svd_ex(m, u, s, vh, &info, &thin, nullptr));
  EXPECT_EQ(status, TOLVA_INFO_SUCCESS);

  const Array reflection({2, 2}, {3, 0, 0, -1}), q({2, 2}), left({2, 2});
  EXPECT_OK(tolva_polar(reflection, q, 0, nullptr));
  EXPECT_TRUE(holds(q, {1, 0, 0, -1}));
  EXPECT_OK(tolva_polar_forward(reflection, q, left, s, vh, 1, nullptr));
  EXPECT_TRUE(holds(q, {1, 0, 0, 1}));
  EXPECT_OK(tolva_polar_backward(left, s, vh, Array({2, 2}, {0, 1, 0, 0}), q, nullptr));
  EXPECT_TRUE(holds(q, {0, 0.5, -0.5, 0}));
}

TEST(Linalg, QrCholeskyAndSystems) {
  const Array a({2, 2}, {4, 2, 2, 5}), b({2}, {2, 9}), factor({2, 2}), out({2, 2}), x({2});
  std::int32_t status = -1;
  const tolva_tensor info{&status, TOLVA_INT32};
  EXPECT_OK(tolva_cholesky(a, factor, TOLVA_UPPER, &info, nullptr));
  EXPECT_TRUE(holds(factor, {2, 1, 0, 2}));
  EXPECT_EQ(status, TOLVA_INFO_SUCCESS);
  EXPECT_OK(tolva_cholesky_solve(b, factor, x, TOLVA_UPPER, nullptr));
  EXPECT_TRUE(holds(x, {-0.5, 2}));
  EXPECT_OK(tolva_solve_triangular(a, b, x, TOLVA_LOWER, 1, nullptr));
  EXPECT_TRUE(holds(x, {2, 5}));
  EXPECT_OK(tolva_solve(a, b, b, nullptr, nullptr));
  EXPECT_TRUE(holds(b, {-0.5, 2}));
  EXPECT_OK(tolva_inv(factor, out, nullptr, nullptr));
  EXPECT_TRUE(holds(out, {0.5, -0.25, 0, 0.5}));
  EXPECT_OK(tolva_inv(Array({2, 2}, {1, 2, 2, 4}), out, &info, nullptr));
  EXPECT_EQ(status, TOLVA_INFO_SINGULAR);

  const Array sign(Extents{}), logarithm(Extents{}), column({2, 1}, {3, 4}), r({2, 1}), top({1, 1});
  EXPECT_OK(tolva_slogdet(a, sign, logarithm, nullptr));
  EXPECT_TRUE(holds(sign, {1}));
  EXPECT_TRUE(holds(logarithm, {std::log(16)}));
  EXPECT_OK(tolva_qr(column, out, r, nullptr));
  EXPECT_TRUE(holds(r, {5, 0}));
  EXPECT_NEAR(out.values[2], 0.8, 1e-15);
  EXPECT_OK(tolva_qr(column, nullptr, top, nullptr));
  EXPECT_TRUE(holds(top, {5}));
}

TEST(Linalg, MatrixFunctions) {
  const Array h({2, 2}, {4, 0, 0, 0.25}), out({2, 2}), w({2}), v({2, 2});
  const double floor = 1;
  const auto gives = [&](auto function, double first, double second) {
    EXPECT_OK(function(h, out, &floor, nullptr));
    return holds(out, {first, 0, 0, second});
  };
  EXPECT_TRUE(gives(tolva_sqrtmh, 2, 1));
  EXPECT_TRUE(gives(tolva_inv_sqrtmh, 0.5, 1));
  EXPECT_TRUE(gives(tolva_logmh, std::log(4), 0));
  EXPECT_TRUE(gives(tolva_expmh, std::exp(4), std::exp(1)));
  EXPECT_OK(tolva_powmh(h, 1.5, out, nullptr, nullptr));
  EXPECT_TRUE(holds(out, {8, 0, 0, 0.125}));

  const tolva_matrix_function square{sizeof square, TOLVA_POWMH, 2};
  EXPECT_OK(tolva_function_forward(&square, h, out, w, v, nullptr));
  EXPECT_TRUE(holds(out, {16, 0, 0, 0.0625}));
  EXPECT_OK(tolva_function_backward(&square, w, v, Array({2, 2}, {1, 1, 1, 1}), out, nullptr));
  EXPECT_TRUE(holds(out, {8, 4.25, 4.25, 0.5}));
}

/// The matrix (1 0 2; 0 3 0).
struct Sparse : ::testing::Test {
  void SetUp() override { ASSERT_OK(tolva_sparse_create(&arrays, 2, 3, nullptr, &matrix.handle)); }

  const std::int64_t three = 3;
  std::int32_t indices[3] = {0, 2, 1}, indptr[3] = {0, 2, 3};
  const Array data{{3}, {1, 2, 3}};
  const tolva_sparse_arrays arrays{
      data.tensor, {indices, TOLVA_INT32, 1, &three}, {indptr, TOLVA_INT32, 1, &three}};
  OwnedMatrix matrix;
};

TEST_F(Sparse, Products) {
  const Array out({2, 2}), bias({2}, {1, -1}), tall({3, 3});
  OwnedEpilogue relu;
  ASSERT_OK(tolva_epilogue_named("relu", &relu.handle));
  const tolva_sparse_options options{sizeof options, bias, relu};
  EXPECT_OK(tolva_sparse_matmul(matrix, b, out, &options, nullptr));
  EXPECT_TRUE(holds(out, {6, 0, 1, 2}));
  EXPECT_OK(tolva_sparse_contract(matrix, b, out, nullptr, nullptr));
  EXPECT_TRUE(holds(out, {5, -4, 0, 3}));
  EXPECT_OK(tolva_sparse_linear(a, matrix, out, nullptr, nullptr));
  EXPECT_TRUE(holds(out, {7, 6, 16, 15}));
  EXPECT_OK(tolva_sparse_rmatmul(b, matrix, tall, nullptr, nullptr));
  EXPECT_TRUE(holds(tall, {1, 0, 2, 0, 3, 0, 2, -6, 4}));
  const Array image({1, 1, 2, 2});
  EXPECT_OK(tolva_sparse_conv2d(Array({1, 1, 2, 3}, a.values), matrix, TOLVA_NHWC, image, nullptr, nullptr));
  EXPECT_TRUE(holds(image, {7, 6, 16, 15}));

  const tolva_tensor operands[] = {{.data = matrix, .flags = TOLVA_SPARSE}, b.tensor};
  EXPECT_OK(tolva_einsum("ik,kj->ji", 2, operands, out, nullptr, nullptr, nullptr, nullptr));
  EXPECT_TRUE(holds(out, {5, 0, -4, 3}));
  EXPECT_EQ(tolva_sparse_matmul(matrix, &operands[0], out, nullptr, nullptr), TOLVA_VALUE_ERROR);

  std::size_t bytes = SIZE_MAX;
  EXPECT_OK(tolva_sparse_workspace_bytes(matrix, b, out, nullptr, nullptr, &bytes));
  EXPECT_LT(bytes, SIZE_MAX);
}

TEST_F(Sparse, TwoMatrices) {
  OwnedMatrix turned, pattern;
  ASSERT_OK(tolva_sparse_transposed(matrix, &turned.handle));
  ASSERT_OK(tolva_sparse_combined_pattern(TOLVA_SPARSE_MATMUL, turned, matrix, nullptr, &pattern.handle));
  const std::int64_t four = 4, five = 5;
  const Array values({5}), totals({3}), total({}), diagonal({2});
  Extents new_indices(5), new_indptr(4);
  const tolva_sparse_arrays out{
      values.tensor, {new_indices.data(), TOLVA_INT64, 1, &five}, {new_indptr.data(), TOLVA_INT64, 1, &four}};
  EXPECT_OK(tolva_sparse_read(pattern, &out, nullptr));
  EXPECT_TRUE(holds(values, {1, 1, 1, 1, 1}));
  EXPECT_EQ(new_indices, (Extents{0, 2, 1, 0, 2}));
  EXPECT_EQ(new_indptr, (Extents{0, 2, 3, 5}));
  EXPECT_OK(tolva_sparse_combine(TOLVA_SPARSE_MATMUL, turned, matrix, pattern, values, nullptr));
  EXPECT_TRUE(holds(values, {1, 2, 9, 2, 4}));

  OwnedMatrix borrowed, other, both;
  const Array tens({3}, {10, 20, 30});
  ASSERT_OK(tolva_sparse_create_uninspected(&arrays, 2, 3, &borrowed.handle));
  ASSERT_OK(tolva_sparse_with_data(borrowed, tens, &other.handle));
  ASSERT_OK(tolva_sparse_combined_pattern(TOLVA_SPARSE_ADD, matrix, other, nullptr, &both.handle));
  EXPECT_OK(tolva_sparse_combine(TOLVA_SPARSE_ADD, matrix, other, both, totals, nullptr));
  EXPECT_TRUE(holds(totals, {11, 22, 33}));
  EXPECT_OK(tolva_sparse_combine(TOLVA_SPARSE_SUBTRACT, matrix, other, both, tens, nullptr));
  EXPECT_TRUE(holds(tens, {-9, -18, -27}));
  EXPECT_TRUE(
      fails(tolva_sparse_combine(3, matrix, other, both, totals, nullptr), TOLVA_VALUE_ERROR, "operation"));

  const std::int32_t axis = 0;
  EXPECT_OK(tolva_sparse_sum(matrix, &axis, totals, nullptr));
  EXPECT_TRUE(holds(totals, {1, 3, 2}));
  EXPECT_OK(tolva_sparse_sum(matrix, nullptr, total, nullptr));
  EXPECT_TRUE(holds(total, {6}));
  EXPECT_OK(tolva_sparse_diagonal(turned, diagonal, nullptr));
  EXPECT_TRUE(holds(diagonal, {1, 3}));
}

TEST_F(Sparse, Conversions) {
  const Array sum({2, 3}), sampled({3}), dense({3, 2});
  EXPECT_OK(tolva_sparse_add(a, matrix, sum, nullptr));
  EXPECT_TRUE(holds(sum, {2, 2, 5, 4, 8, 6}));
  EXPECT_OK(tolva_sparse_sddmm(matrix, Array({2, 1}, {1, 10}), Array({1, 3}, {4, 5, 6}), sampled, nullptr));
  EXPECT_TRUE(holds(sampled, {4, 6, 50}));

  OwnedMatrix flipped;
  {
    OwnedMatrix borrowed, revalued;
    ASSERT_OK(tolva_sparse_create_uninspected(&arrays, 2, 3, &borrowed.handle));
    ASSERT_OK(tolva_sparse_with_data(borrowed, sampled, &revalued.handle));
    ASSERT_OK(tolva_sparse_transposed(revalued, &flipped.handle));
  }
  std::int64_t rows = 0, columns = 0, nnz = 0;
  EXPECT_OK(tolva_sparse_shape(flipped, &rows, &columns));
  EXPECT_OK(tolva_sparse_nnz(flipped, &nnz));
  EXPECT_EQ((Extents{rows, columns, nnz}), (Extents{3, 2, 3}));
  EXPECT_OK(tolva_sparse_to_dense(flipped, dense, nullptr));
  EXPECT_TRUE(holds(dense, {4, 0, 0, 50, 6, 0}));

  const std::int64_t four = 4;
  Extents new_indices(3), new_indptr(4);
  const tolva_sparse_arrays out{sampled.tensor,
                                {new_indices.data(), TOLVA_INT64, 1, &three},
                                {new_indptr.data(), TOLVA_INT64, 1, &four}};
  EXPECT_OK(tolva_sparse_transpose(matrix, &out, nullptr));
  EXPECT_TRUE(holds(sampled, {1, 3, 2}));
  EXPECT_EQ(new_indices, (Extents{0, 1, 0}));
  EXPECT_EQ(new_indptr, (Extents{0, 1, 2, 3}));
}

}  // namespace
}  // namespace tolva::testing
