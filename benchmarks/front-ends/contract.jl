# Prints the median seconds of each EQUATION EXTENT from Julia.
using Tolva
include("timing.jl")

for (equation, extent) in Iterators.partition(ARGS, 2)
    # Reversed labels on column-major arrays are the same problem in memory.
    terms = reverse.(split(equation, r",|->"))
    A, B, C = (rand(fill(parse(Int, extent), length(term))...) for term in terms)
    reversed = "$(terms[1]),$(terms[2])->$(terms[3])"
    println("Julia $equation ", median_seconds(() -> einsum!(C, reversed, A, B)))
end
