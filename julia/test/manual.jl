@testset "the manual's code runs" begin
    page = read(joinpath(@__DIR__, "..", "..", "docs", "julia.md"), String)
    scope = Module()
    for block in eachmatch(r"^```julia\n(.*?)^```"ms, page)
        occursin("TensorOperations", block[1]) && !HAS_TENSOROPERATIONS && continue
        include_string(scope, String(block[1]))
    end
    @test Core.eval(scope, :(size(Vt))) == (3, 8, 1000)
end
