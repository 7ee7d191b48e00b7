# TensorOperations.jl names dimensions by position. Here the dimensions of A and then of B get the labels 1, 2, ...
module TolvaTensorOperationsExt

using TensorOperations: TensorOperations as TO, Index2Tuple, StridedView, linearize
using Tolva: Tolva

struct Backend <: TO.AbstractBackend end

Tolva.TolvaBackend() = Backend()

function Tolva.strided(A::StridedView)
    view = Tolva.strided(parent(A))
    eltype(A) === eltype(parent(A)) || return nothing
    view.data += A.offset * view.item_size
    view.shape, view.strides = Int[size(A)...], Int[strides(A)...]
    return Tolva.conjugate!(view, A.op === conj || A.op === adjoint)
end

function TO.tensoradd!(C::AbstractArray, A::AbstractArray, pA::Index2Tuple, conjA::Bool, α::Number, β::Number,
                       ::Backend, allocator = TO.DefaultAllocator())
    TO.argcheck_tensoradd(C, A, pA)
    return Tolva.add!(C, linearize(pA), A, 1:ndims(A); alpha = α, beta = β, conjA)
end

function TO.tensortrace!(C::AbstractArray, A::AbstractArray, p::Index2Tuple, q::Index2Tuple, conjA::Bool,
                         α::Number, β::Number, ::Backend, allocator = TO.DefaultAllocator())
    TO.argcheck_tensortrace(C, A, p, q)
    labels = collect(1:ndims(A))
    labels[Int[q[2]...]] .= q[1]
    return Tolva.trace!(C, linearize(p), A, labels; alpha = α, beta = β, conjA)
end

function TO.tensorcontract!(C::AbstractArray, A::AbstractArray, pA::Index2Tuple, conjA::Bool,
                            B::AbstractArray, pB::Index2Tuple, conjB::Bool, pAB::Index2Tuple,
                            α::Number, β::Number, ::Backend, allocator = TO.DefaultAllocator())
    TO.argcheck_tensorcontract(C, A, pA, B, pB, pAB)
    labelsB = collect(ndims(A) .+ (1:ndims(B)))
    labelsB[Int[pB[1]...]] .= pA[2]
    free = Int[pA[1]..., (ndims(A) .+ pB[2])...]
    return Tolva.contract!(C, free[Int[linearize(pAB)...]], A, 1:ndims(A), B, labelsB;
                           alpha = α, beta = β, conjA, conjB)
end

end
