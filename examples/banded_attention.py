"""Causal sliding-window attention on one long sequence, trained to predict the next token.

The sequence repeats a random phrase for a while, then another. A head learns to find where the last few tokens came
before, and to copy what followed them. Time and memory are linear in the length, and the band has no mask to store.
"""

import numpy as np
import torch
from _gallery import flags, panels, save
from torch import nn
from torch.nn.functional import one_hot

import kernfold as kf

options = flags(__doc__, device=True)
length = 2000 if options.small else 100_000
VOCABULARY, CONTEXT, WIDTH, WINDOW, PASSAGE, STEPS = 16, 3, 32, 64, 125, 20


def sequence():
    """Tokens, one-hot, and the few that come before each."""
    phrases = [torch.randint(VOCABULARY, [period]) for period in torch.randint(8, 25, [length // PASSAGE])]
    tokens = torch.cat([phrase.repeat(PASSAGE)[:PASSAGE] for phrase in phrases])
    tokens = one_hot(tokens, VOCABULARY).float().to(options.device)
    padded = torch.cat([tokens.new_zeros(CONTEXT, VOCABULARY), tokens])
    return tokens, torch.cat([padded[lag : lag + length] for lag in range(CONTEXT)], dim=1)


torch.manual_seed(0)
query, key = (nn.Linear(CONTEXT * VOCABULARY, WIDTH, bias=False).to(options.device) for _ in range(2))
window = kf.pairs.band(-WINDOW, -1)  # -WINDOW <= j - i <= -1


def attention(contexts):
    scores = (kf.rows(query(contexts)) * kf.cols(key(contexts))).sum(-1) / WIDTH**0.5
    return scores.on(window).softmax(dim=1)


optimiser = torch.optim.Adam([query.weight, key.weight], lr=0.05)
history = []
for _ in range(STEPS):
    tokens, contexts = sequence()
    probabilities = attention(contexts) @ tokens
    loss = -((probabilities * tokens).sum(1) + 1e-2).log().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    history.append((probabilities.argmax(1) == tokens.argmax(1)).float().mean().item())
print(f"{length:,} tokens: {history[0]:.1%} of a fresh sequence are predicted at first, and {history[-1]:.1%} at last")

figure, (left, right) = panels(2, 5)
weights = attention(contexts[: 2 * PASSAGE]).dense().detach().cpu().numpy()
image = left.imshow(np.ma.masked_equal(weights, 0), cmap="YlGnBu", vmin=0, vmax=0.4)
left.set(title=f"Attention in the first {len(weights)} of {length:,} tokens", xlabel="key", ylabel="query")
figure.colorbar(image, extend="max")
right.plot(history, label="one head")
right.axhline(1 / VOCABULARY, color="grey", linestyle="dashed", label="chance")
right.set(title="Share of next tokens predicted right", xlabel="training step", ylim=(0, 1))
right.locator_params("x", integer=True)
right.legend(loc="center right")
save(figure, options.output)
