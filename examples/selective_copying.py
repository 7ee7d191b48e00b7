"""Trains a selective state-space model to repeat the few symbols that are scattered among blanks.

pip install torch
python examples/selective_copying.py [--device cuda] [--length 32] [--symbols 4] [--updates 600]
"""

import argparse
import time

import torch
from torch import Tensor, nn

import tolva

BLANK, CUE, FIRST_SYMBOL, VOCABULARY = 0, 1, 2, 8
BATCH, WIDTH, CHANNELS, STATES = 64, 32, 64, 8

rms_norm = tolva.elementwise("y = x * rsqrt(mean(x * x) + 1e-6) * w;", inputs=["x", "w"], outputs=["y"])
selective_scan = tolva.scan(
    """
    float dt = softplus(pace);
    h = exp(dt * A) * h + dt * x * B;
    y = (sum(h * C) + D * x) * gate * sigmoid(gate);
    """,
    inputs=["x", "pace", "gate", "B", "C"],
    params=["A", "D"],
    state=["h"],
    outputs=["y"],
    axis=1,
)


class Layer(nn.Module):
    """Each token sets its own time step, so the state can take in a symbol and pass over a blank."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.into_channels = nn.Linear(WIDTH, 3 * CHANNELS)
        self.into_states = nn.Linear(WIDTH, 2 * STATES)
        self.log_rates = nn.Parameter(torch.linspace(-3, 1, STATES).repeat(CHANNELS, 1))
        self.skip = nn.Parameter(torch.ones(CHANNELS, 1))
        self.out = nn.Linear(CHANNELS, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = rms_norm(tokens, self.scale)
        x, pace, gate = self.into_channels(normed)[..., None].chunk(3, dim=2)
        b, c = self.into_states(normed)[:, :, None].chunk(2, dim=3)
        y, _ = selective_scan(x, pace, gate, b, c, A=-self.log_rates.exp(), D=self.skip)
        return tokens + self.out(y[..., 0])


def draw(count: int, length: int, symbols: int, device: str) -> tuple[Tensor, Tensor]:
    """Sequences that end in one cue for each symbol, and the symbols in their order."""
    answers = torch.randint(FIRST_SYMBOL, VOCABULARY, (count, symbols), device=device)
    places = torch.rand(count, length, device=device).argsort(1)[:, :symbols].sort(1).values
    scattered = torch.full((count, length), BLANK, device=device).scatter(1, places, answers)
    return torch.cat([scattered, torch.full_like(answers, CUE)], 1), answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--length", type=int, default=32, help="tokens before the cues")
    parser.add_argument("--symbols", type=int, default=4, help="how many of them are to be repeated")
    parser.add_argument("--updates", type=int, default=600)
    options = parser.parse_args()
    if options.updates < 1 or not 1 <= options.symbols <= options.length:
        parser.error("--updates must be at least 1, and --symbols from 1 to --length")

    torch.manual_seed(0)
    task = (options.length, options.symbols, options.device)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Layer(), Layer(), nn.Linear(WIDTH, VOCABULARY))
    optimizer = torch.optim.Adam(model.to(options.device).parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.updates)
    start = time.perf_counter()
    for _ in range(options.updates):
        sequences, answers = draw(BATCH, *task)
        loss = nn.functional.cross_entropy(model(sequences)[:, options.length :].mT, answers)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        sequences, answers = draw(1000, *task)
        accuracy = (model(sequences)[:, options.length :].argmax(-1) == answers).float().mean().item()
    print(f"accuracy {accuracy:.1%} after {time.perf_counter() - start:.1f} s on {options.device}")


if __name__ == "__main__":
    main()
