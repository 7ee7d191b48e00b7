using TensorOperations
using TensorOperations: ManualAllocator, StridedView

@testset "TensorOperations" begin
    tolva = TolvaBackend()
    A, B = randn(ComplexF64, 3, 4, 5, 4, 2), view(randn(ComplexF64, 5, 7, 3), :, 6:-2:1, :)
    M, D = randn(ComplexF64, 2, 6)', Diagonal(randn(ComplexF64, 2))

    # Each case gives the same result with the default back end.
    cases = [
        backend -> @tensor(backend = backend, C[c, a, b] := 2 * conj(B[a, b, c])),
        backend -> @tensor(backend = backend, C[e, a, c] := A[a, b, c, b, e]),
        backend -> @tensor(backend = backend, C[f, g] := conj(A[a, b, c, b, e]) * B[c, f, a] * M[g, e]),
        backend -> @tensor(backend = backend, C[a, c, b, d] := M[a, b] * conj(M[c, d])),
        backend -> @tensor(backend = backend, conj(M[a, b]) * M[a, b]),
        backend -> @tensor(backend = backend, C[c, a] := M[a, b] * conj(D[b, c])),
        backend -> begin
            C = ones(ComplexF64, 6, 12)
            V = view(C, :, 1:2:12)
            @tensor backend = backend V[a, b] -= (1 + 2im) * M[a, c] * M[b, c]
            C
        end,
        backend -> @tensor(backend = backend, allocator = ManualAllocator(),
                           C[a, d] := M[a, b] * M[c, b] * M[c, d]),
        backend -> ncon([A, B], [[1, 2, 3, 2, -2], [3, -1, 1]]; backend),
    ]
    @testset "case $index" for (index, case) in enumerate(cases)
        @test case(tolva) ≈ case(TensorOperations.DefaultBackend())
    end

    S = conj(StridedView(A)[2:3, 2, :, 1, 2])
    @test Tolva.readable(S).data == pointer(A, LinearIndices(A)[2, 2, 1, 1, 2])
    @test @tensor(backend = tolva, C[b, a] := S[a, b]) == A[2:3, 2, :, 1, 2]'

    row = ones(1, 2)
    @test_throws DimensionMismatch @tensor backend = tolva C[a, c] := M[b, a] * row[b, c]
    @test_throws TensorOperations.IndexError tensoradd!(zeros(2), M, ((1, 2), ()), false, 1, 0, tolva)
end
