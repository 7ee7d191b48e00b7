# A CuArray goes by pointer, on the task's stream. Its views are unwrapped as those of any array are.
module TolvaCUDAExt

using CUDA: CUDA, CuArray
using Tolva: Tolva

function Tolva.strided(A::CuArray)
    # The task's stream belongs to the task's device.
    if CUDA.device(A) != CUDA.device()
        throw(ArgumentError("the array is on $(CUDA.device(A)) but the task's device is $(CUDA.device())"))
    end
    # Taking the pointer makes CUDA.jl wait for any other stream that last used the array.
    data = Ptr{Cvoid}(UInt(pointer(A)))
    return Tolva.View(A, data, CUDA.deviceid(CUDA.device()), Ptr{Cvoid}(CUDA.stream().handle))
end

Tolva.allocate(owner::CuArray, T, shape) = similar(owner, T, Tuple(shape))

end
