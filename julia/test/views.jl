const STRIDED = Any[
    A -> view(A, 2:3, 6:-2:1, :),
    A -> view(A, 3, :, 2:5),
    A -> view(A, 5:3:40),
    A -> view(A, :, 2:4, 2, 1),
    A -> view(A, 2, 3, 4),
    A -> view(A, 3:2, :, :),
    A -> view(A, :, 2, :)',
    A -> transpose(view(A, :, 2, 3)),
    A -> view(view(A, :, :, 2)', 2:3, 4:-1:2)',
    A -> PermutedDimsArray(view(A, 4:-1:1, :, 2:3), (3, 1, 2)),
    A -> reshape(view(A, 1:2:4, :, 2:3), 2, 2, 1, 6),
    A -> reshape(view(A, :, :, 1)', 3, 2, 4),
    A -> reinterpret(Float64, view(A, :, 2:3, 1)),
    A -> reinterpret(reshape, Float64, view(A, 2, :, :)),
]
const NOT_STRIDED = Any[A -> view(A, [3, 1], :, 2), A -> vec(view(A, 1:3, :, 1))]

@testset "views" begin
    @testset "wrapper $index" for (index, wrap) in enumerate([STRIDED; NOT_STRIDED])
        A = randn(ComplexF64, 4, 6, 5)
        V = wrap(A)
        @test Base.mightalias(Tolva.readable(V).owner, A) == (index <= length(STRIDED))
        @test einsum("...", V) == collect(V)

        # As a result: the view gets the values, and the rest of its parent stays.
        alpha, beta = eltype(V) <: Real ? (2.0, 3.0) : (2.0 + im, 3.0 - 2im)
        source, expected = randn(eltype(V), size(V)), copy(A)
        copyto!(wrap(expected), alpha * source + beta * collect(V))
        @test einsum!(V, "...", source; alpha, beta) === V
        @test A ≈ expected
    end

    @testset "reshaping agrees with Julia's" begin
        A = reshape(collect(1.0:576), 12, 12, 4)
        ranges = [1:1:12, 1:2:12, 12:-1:1, 2:1:5, 3:1:3]
        for rows in ranges, columns in ranges, _ in 1:8
            V = view(A, rows, columns, :)
            divisor(n) = rand(filter(d -> n % d == 0, 1:n))
            m = divisor(length(V))
            R = reshape(V, m, divisor(length(V) ÷ m), :)
            @test einsum("ijk", R) == collect(R)
        end
    end

    @testset "other arrays are copied" begin
        @test einsum("i,i", 1:3, trues(3))[] === 6
        @test einsum("ij", Symmetric([1.0 2; 0 3])) == [1 2; 2 3]
        @test einsum("i", reinterpret(Float32, [(1.0f0, 2.0f0)])) == [1, 2]
    end
end
