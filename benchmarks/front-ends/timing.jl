function median_seconds(call)
    call()
    times, total = Float64[], 0.0
    while total < 0.4 || length(times) < 5
        total += last(push!(times, @elapsed call()))
    end
    return sort!(times)[end÷2+1]
end
