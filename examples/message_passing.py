"""A graph attention network that classifies nodes from noisy features and a few labels.

A layer scores each edge with a small network, as GATv2 does, and averages each node's neighbours by the softmax of
those scores. Restricted to the graph, it stores nothing for each edge and channel, forward or backward.
"""

import torch
from _gallery import flags, panels, save
from torch import nn
from torch.nn.functional import cross_entropy, leaky_relu, one_hot

import kernfold as kf

options = flags(__doc__, device=True)
count, epochs = (1500, 40) if options.small else (20_000, 60)
CLASSES, WIDTH, NEIGHBOURS, NOISE = 4, 16, 12, 1.0

# Nodes in a square, whose classes form a spiral. The network sees the graph and the features, but no coordinates.
torch.manual_seed(0)
places = 2 * torch.rand(count, 2) - 1
turn = torch.atan2(*places.T) / (2 * torch.pi) + (0.3 if options.small else 1.3) * places.norm(dim=1)
classes = (CLASSES * (turn % 1)).long()
features = one_hot(classes) + NOISE * torch.randn(count, CLASSES)
places, classes, features = (array.to(options.device) for array in (places, classes, features))
known, unknown = slice(count // 10), slice(count // 10, None)

edge_index = kf.ops.knn_graph(places, NEIGHBOURS, loop=True)  # as in PyTorch Geometric
graph = kf.pairs.from_edge_index(edge_index)


class Attention(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.target, self.source = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)
        self.score = nn.Parameter(torch.randn(outputs) / outputs**0.5)

    def forward(self, h):
        messages = self.source(h)
        scores = leaky_relu(kf.rows(self.target(h)) + kf.cols(messages), 0.2) @ self.score
        return scores.on(graph).softmax(dim=1) @ messages


layers = Attention(CLASSES, WIDTH), nn.ELU(), Attention(WIDTH, WIDTH), nn.ELU(), Attention(WIDTH, CLASSES)
network = nn.Sequential(*layers).to(options.device)
optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
for _ in range(epochs):
    optimiser.zero_grad()
    cross_entropy(network(features)[known], classes[known]).backward()
    optimiser.step()

guesses = {"Features alone": features.argmax(1), "With messages": network(features).argmax(1)}
accuracies = {name: (guess == classes)[unknown].float().mean().item() for name, guess in guesses.items()}
print(f"{count:,} nodes, {len(graph):,} edges. Unlabelled nodes that are classified right:")
print(*(f"{name}: {accuracy:.1%}" for name, accuracy in accuracies.items()), sep="\n")

square = {"xticks": [], "yticks": [], "xlim": (-1, 1), "ylim": (-1, 1), "aspect": 1}
figure, (left, *others) = panels(3, 3.4, subplot_kw=square)
places, edge_index, colours = places.cpu(), edge_index.cpu(), {"cmap": "tab10", "vmin": 0, "vmax": 10, "linewidths": 0}
near = (200 / count) ** 0.5
ends = places[edge_index[:, places[edge_index[1]].abs().amax(1) < 1.3 * near]]
left.plot(ends[..., 0], ends[..., 1], color="silver", linewidth=0.5, zorder=0)
left.scatter(*places.T, c=classes.cpu(), s=30, **colours)
left.set(title="True classes, close up", xlim=(-near, near), ylim=(-near, near))
for axes, (name, guess) in zip(others, guesses.items(), strict=True):
    axes.scatter(*places.T, c=guess.cpu(), s=5e5 / count, **colours)
    axes.set(title=f"{name}: {accuracies[name]:.0%} right")
save(figure, options.output)
