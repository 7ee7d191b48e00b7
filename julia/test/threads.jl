@testset "threads and finalizers" begin
    Threads.nthreads() > 1 || @info "One thread only: start Julia with --threads 4 for a real test."
    A = randn(24, 24)
    shared = Tolva.Plan("ik,kj", A, A)
    right = zeros(Bool, 400)
    Threads.@threads for task in eachindex(right)
        n = 2 + task % 20
        B = fill(Float64(task), n, n)
        own = Tolva.Plan("ik,kj", B, B)
        # Other tasks' plans are finalized while this one's calls run.
        task % 40 == 0 && GC.gc(false)
        refusal = try
            einsum("i,i", ones(task + 2), ones(2))
        catch problem
            problem.msg
        end
        right[task] = own(B, B) == fill(n * task^2, n, n) && shared(A, task * A) ≈ task * A * A &&
                      eigh(B).values[end] ≈ n * task && occursin("extent $(task + 2) ", refusal)
    end
    GC.gc()
    @test all(right)

    Tolva.set_num_threads(3)
    @test Tolva.get_num_threads() == 3
    Tolva.set_num_threads(0)
end
