using LinearAlgebra, Random, Test, Tolva

Random.seed!(1)

const HAS_TENSOROPERATIONS = Base.find_package("TensorOperations") !== nothing

"The message of the `E` that `f` throws."
message(f, E = ArgumentError) = (@test_throws E f()).value.msg

@testset "Tolva" begin
    include("views.jl")
    include("contractions.jl")
    include("linalg.jl")
    include("threads.jl")
    include("manual.jl")
    if !HAS_TENSOROPERATIONS
        @info "Skipped the tests of the back end: TensorOperations.jl is not installed."
        @test occursin("using TensorOperations", message(TolvaBackend, ErrorException))
    else
        include("tensoroperations.jl")
    end
end
