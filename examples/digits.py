"""k-means and a k-nearest-neighbour classifier on scikit-learn's handwritten digits, each 8 by 8 pixels."""

import numpy as np
from _gallery import flags, panels, save
from sklearn.datasets import load_digits

import kernfold as kf

options = flags(__doc__)
CLUSTERS, NEIGHBOURS = 30, 5

images, digits = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(images))
test, train = (order[:300], order[300:900]) if options.small else (order[:600], order[600:])

# k-means sees no labels. A cluster is then named after its most common digit.
clusters = kf.ops.kmeans(images[train], CLUSTERS, n_init=10)
members = np.zeros((CLUSTERS, 10), int)
np.add.at(members, (clusters.labels, digits[train]), 1)
purity = members.max(1).sum() / len(train)
print(f"k-means: inertia {clusters.inertia:,.0f}; {purity:.1%} of the images show their cluster's digit")

# Each held-out image takes the vote of its nearest training images. As a formula, the search is
# `((kf.rows(a) - kf.cols(b)) ** 2).sum(-1).kmin(k, axis=1)`.
distances, nearest = kf.ops.knn(images[test], images[train], NEIGHBOURS)
predicted = np.eye(10)[digits[train][nearest]].sum(1).argmax(1)
accuracy = np.mean(predicted == digits[test])
print(f"{NEIGHBOURS}-NN: {accuracy:.1%} of {len(test)} held-out images are right")


def show(axes, table, names):
    """A table of images, of shape (rows, columns, 64), each with a digit in its corner."""
    tiles = np.pad(table.reshape(*names.shape, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
    axes.imshow(np.block([list(row) for row in tiles]), cmap="gray_r")
    for (row, column), name in np.ndenumerate(names):
        axes.text(10 * column - 0.3, 10 * row + 2, name, color="C0", weight="bold")


figure, (left, right) = panels(2, 5.1, subplot_kw={"xticks": [], "yticks": []})
by_digit = members.argmax(1).argsort(stable=True).reshape(5, -1)
show(left, clusters.centres[by_digit], members.argmax(1)[by_digit])
left.set(title=f"{CLUSTERS} centres of k-means: {purity:.1%} pure", xlabel="Blue: the most common digit of the cluster")
is_right = predicted == digits[test]
shown = [*(np.argmax(is_right & (predicted == digit)) for digit in (2, 4, 7)), *np.flatnonzero(~is_right)[:2]]
table = np.column_stack([test[shown], train[nearest[shown]]])
show(right, images[table], digits[table])
right.axvline(9.2, color="C3")
right.set_yticks(10 * np.arange(len(shown)) + 4.5, [f"read as {digit}" for digit in predicted[shown]])
right.set(title=f"Held-out images and their {NEIGHBOURS} nearest: {accuracy:.1%} right", xlabel="Blue: the true digit")
save(figure, options.output)
