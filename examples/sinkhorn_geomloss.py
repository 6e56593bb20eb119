"""One photograph takes the colours of another, by optimal transport with GeomLoss, unchanged.

GeomLoss is written for pykeops. One call, before it is imported, has it run on kernfold instead.
"""

# ruff: noqa: E402
import kernfold.keops

kernfold.keops.install()

import torch
from _gallery import flags, panels, save
from geomloss import SamplesLoss
from skimage import data

options = flags(__doc__, device=True)
stride = 16 if options.small else 2
BLUR = 0.03

# Both photographs are in the public domain (CC0).
source, target = data.chelsea()[::stride, ::stride], data.coffee()[:: 2 * stride, :: 2 * stride]
x, y = (torch.tensor(image / 255, device=options.device).float().reshape(-1, 3) for image in (source, target))

divergence = SamplesLoss("sinkhorn", p=2, blur=BLUR, scaling=0.8, backend="multiscale")
before = divergence(x.requires_grad_(), y)

# Each colour has the mass 1 / len(x). Its gradient, over that mass, points away from where it is transported to.
(gradient,) = torch.autograd.grad(before, x)
moved = x.detach() - len(x) * gradient
after = divergence(moved, y)
print(f"{len(x):,} and {len(y):,} colours: Sinkhorn divergence {before.item():.2e} before, {after.item():.2e} after")

figure, frames = panels(3, 3.1, subplot_kw={"xticks": [], "yticks": []})
result = moved.clamp(0, 1).cpu().numpy().reshape(source.shape)
titles = "Source, by Stefan van der Walt", "Target, by Rachel Michetti", "The source in the target's colours"
for axes, image, title in zip(frames, (source, target, result), titles, strict=True):
    axes.imshow(image)
    axes.set(title=title)
save(figure, options.output)
