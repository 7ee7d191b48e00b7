# TensorOperations.jl with tolva's back end beside its default one. Give Julia, OpenBLAS and OpenMP equal threads.
using LinearAlgebra, Printf, TensorOperations, Tolva
include("timing.jl")

BLAS.set_num_threads(Tolva.get_num_threads())
println(Tolva.get_num_threads(), " threads; ", BLAS.get_config())

function compare(name, operation, T, sizes...)
    arrays = [randn(T, size) for size in sizes]
    results = map((TensorOperations.DefaultBackend(), TolvaBackend())) do backend
        fill!(arrays[1], 0)
        median_seconds(() -> operation(backend, arrays...)), copy(arrays[1])
    end
    (default, expected), (ours, found) = results
    found ≈ expected || error("the results of $name differ")
    @printf "%-20s %-10s default %10.1f us, tolva %10.1f us, %5.2fx\n" name T 1e6default 1e6ours default / ours
end

product(backend, C, A, B) = @tensor backend = backend C[i, j] = A[i, k] * B[k, j]
interleaved(backend, C, A, B) = @tensor backend = backend C[a, e, c, f] = A[a, b, c, d] * B[e, b, f, d]
one_mode(backend, C, A, B) = @tensor backend = backend C[a, b, e, d] = A[a, b, c, d] * B[e, c]
permute(backend, C, A) = @tensor backend = backend C[d, b, a, c] = A[a, b, c, d]
trace(backend, C, A) = @tensor backend = backend C[d, a] = A[a, b, b, d]
function environment(backend, C, L, A, W)
    @tensor backend = backend C[d, e, f] = L[a, b, c] * A[c, s, f] * W[b, t, s, e] * conj(A[a, t, d])
end

cube(n) = (n, n, n, n)
compare("matrix product", product, Float64, (1000, 1000), (1000, 1000), (1000, 1000))
compare("interleaved", interleaved, Float64, cube(30), cube(30), cube(30))
compare("one mode", one_mode, Float64, cube(48), cube(48), (48, 48))
compare("permutation", permute, Float64, cube(48), cube(48))
compare("partial trace", trace, Float64, (48, 48), cube(48))
compare("MPS environment", environment, ComplexF64, (200, 5, 200), (200, 5, 200), (200, 2, 200), (5, 2, 2, 5))
compare("4x4 product", product, Float64, (4, 4), (4, 4), (4, 4))
