"""A bias and GELU fused into contractions that memory bounds."""

import functools
import statistics

import tolva
from tolva._bench.einsum.cases import Case
from tolva._bench.einsum.peers import own_einsum
from tolva._bench.einsum.throughput import TOLERANCES
from tolva._bench.harness import Bench
from tolva._bench.results import Row

_BIAS_GELU = "float z = x + bias; y = 0.5 * z * (1 + erf(z * 0.7071067811865476));"


def _cases(on_gpu: bool) -> dict[str, tuple[Case, str]]:
    """Each with the label that the bias runs along. The result is ever more of the traffic."""
    n = 4 if on_gpu else 1
    return {
        "pair bias": (Case("qkc,ch->hqk", {"q": 384 * n, "k": 384, "c": 128, "h": 8}), "h"),
        "narrowing": (Case("bti,oi->bto", {"b": 64 * n, "t": 4096, "i": 64, "o": 16}), "o"),
        "1x1 convolution": (Case("kc,nchw->nkhw", {"n": 64 * n, "c": 16, "k": 16, "h": 112, "w": 112}), "k"),
        "channel scale": (Case("bcl,c->blc", {"b": 64 * n, "c": 128, "l": 2048}), "c"),
        "widening": (Case("bti,oi->bto", {"b": 64 * n, "t": 4096, "i": 8, "o": 64}), "o"),
    }


def bias_and_gelu(bench: Bench) -> None:
    cases, ratios = bench.select(_cases(bench.is_gpu)), []
    kernel = tolva.elementwise(_BIAS_GELU, ["x", "bias"], ["y"])
    for name, (case, label) in bench.suite("epilogue", "bias and GELU, fused", cases):
        operands = [bench.random(case.shape(term)) for term in case.inputs]
        bias = bench.random([case.sizes[other] if other == label else 1 for other in case.output])
        bare = functools.partial(tolva.einsum, case.equation, *operands)
        fused = functools.partial(bare, epilogue=kernel.bind(bias=bias))
        out, product = fused(), functools.partial(own_einsum, bench, case, *operands)
        peers = {}
        if bench.has_torch:
            gelu = bench.xp.nn.functional.gelu
            peers["torch"] = lambda product=product, bias=bias, gelu=gelu: gelu(product().add_(bias))
        error = bench.relative_error(out, peers["torch"]() if peers else kernel(product(), bias))
        fused_seconds, bare_seconds = (bench.time(functools.partial(work, out=out)) for work in (fused, bare))
        ratios.append(fused_seconds / bare_seconds)
        row = Row(
            name,
            bench.time(fused),
            bench.time_peers(name, peers if bench.peer("torch") else {}),
            bench.roofline(case.bytes(*case.inputs, case.output), case.best_order[0]),
            fused_seconds,
            error,
            TOLERANCES[case.dtype],
            {"time against the bare one": f"{ratios[-1]:.2f}x"},
        )
        bench.add(row)
        if len(ratios) == len(cases):
            mean = statistics.geometric_mean(ratios)
            bench.remark(
                f"time against the bare contraction, with out=: {mean:.2f}x, at most {max(ratios):.2f}x"
            )
