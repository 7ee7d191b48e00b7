# In-place operations on arrays whose dimensions have labels. Unlike an equation, they never broadcast.

"Numbers the labels of the views in turn, and checks that each label has one extent."
function number_labels(operation, views::Vector{View}, terms::Vector{Vector{Any}})
    numbers, seen, sizes = Int32[], Any[], Int[]
    for (view, term) in zip(views, terms)
        if length(term) != length(view.shape)
            throw(ArgumentError("$operation: an array of $(length(view.shape)) dimensions has the labels " *
                                "$(Tuple(term))"))
        end
        for (label, extent) in zip(term, view.shape)
            number = findfirst(isequal(label), seen)
            if number === nothing
                push!(seen, label)
                number = length(push!(sizes, extent))
            elseif sizes[number] != extent
                throw(DimensionMismatch("$operation: label $(repr(label)) has the extents $(sizes[number]) " *
                                        "and $extent"))
            end
            push!(numbers, number)
        end
    end
    return numbers
end

function run_labeled(operation, operands, out, terms, alpha, beta, options)
    labels = number_labels(operation, [operands; out], terms)
    alpha, beta = unconjugate!(out, operands, alpha, beta)
    @checked tolva_einsum_labeled(labels::Ptr{Int32}, length(operands)::Csize_t, operands::Ptr{CTensor},
                                  out::Ptr{CTensor}, alpha::Ref{ComplexF64}, beta::Ref{ComplexF64},
                                  options::Ref{CEinsumOptions}, context(out)::Ref{CContext})
end

"The view of operand `index`. A `Diagonal` is read as its vector, and its two labels become one everywhere."
operand!(terms, index, A::AbstractArray) = readable(A)

function operand!(terms, index, A::Diagonal)
    length(terms[index]) == 2 || return readable(A)
    kept, dropped = terms[index]
    foreach(term -> replace!(term, dropped => kept), terms)
    pop!(terms[index])
    return readable(A.diag)
end

"`terms` holds the labels of each array and then those of `C`."
function labeled!(operation, C, arrays, conjugated, terms, alpha, beta; options...)
    for label in terms[end]
        if occurrences(label, terms[end]) > 1 || !any(term -> occurrences(label, term) > 0, terms[1:end-1])
            throw(ArgumentError("$operation: the result's label $(repr(label)) is repeated or in no operand"))
        end
    end
    T = computation_type((C, arrays...))
    operands = View[conjugate!(operand!(terms, i, arrays[i]), conjugated[i]) for i in eachindex(arrays)]
    return writing(C) do out
        run_labeled(operation, operands, out, terms, scalar(alpha, T), scalar(beta, T),
                    einsum_options(T; options...))
    end
end

terms_of(labels...) = Vector{Any}[Any[term...] for term in labels]
occurrences(label, term) = count(isequal(label), term)

"""
    add!(C, labelsC, A, labelsA; alpha=1, beta=1, conjA=false)

Sets `C` to `alpha * A + beta * C`, matching dimensions by label, as in `add!(C, "jik", A, "ijk")`.
Labels are the elements of a string, a tuple or a vector.
"""
function add!(C::AbstractArray, labelsC, A::AbstractArray, labelsA; alpha = 1, beta = 1, conjA = false)
    source, target = terms = terms_of(labelsA, labelsC)
    if length(source) != length(target)
        throw(ArgumentError("add!: the labels $(Tuple(target)) must be a permutation of $(Tuple(source))"))
    end
    return labeled!("add!", C, (A,), (conjA,), terms, alpha, beta)
end

"""
    trace!(C, labelsC, A, labelsA; alpha=1, beta=0, conjA=false)

Sets `C` to `alpha` times the trace of `A` over each label that it has twice, plus `beta * C`, as in
`trace!(C, "ji", A, "ikjk")`.
"""
function trace!(C::AbstractArray, labelsC, A::AbstractArray, labelsA; alpha = 1, beta = 0, conjA = false)
    source, target = terms = terms_of(labelsA, labelsC)
    for label in source
        occurrences(label, source) == (occurrences(label, target) > 0 ? 1 : 2) && continue
        throw(ArgumentError("trace!: label $(repr(label)) must be twice in A, or once in A and in C"))
    end
    return labeled!("trace!", C, (A,), (conjA,), terms, alpha, beta)
end

"""
    contract!(C, labelsC, A, labelsA, B, labelsB; alpha=1, beta=0, conjA=false, conjB=false, options...)

Sets `C` to `alpha` times the product of `A` and `B`, summed over the labels that `C` lacks, plus `beta * C`,
as in `contract!(C, "ij", A, "ik", B, "kj")`. The options are those of [`einsum`](@ref).
"""
function contract!(C::AbstractArray, labelsC, A::AbstractArray, labelsA, B::AbstractArray, labelsB;
                   alpha = 1, beta = 0, conjA = false, conjB = false, options...)
    return labeled!("contract!", C, (A, B), (conjA, conjB), terms_of(labelsA, labelsB, labelsC), alpha, beta;
                    options...)
end
