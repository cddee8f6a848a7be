"""Which measurements predict the progression of diabetes, and by how much?

It draws the answer in `demo.png`, or in the file that its argument names.
"""

import sys

import jax
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes

import effop

X, y = load_diabetes(return_X_y=True, as_frame=True)
print(f"Diabetes: {len(X)} patients and {X.shape[1]} measurements.\n")

tuned = effop.tune(X, y, "auto")
print("More likely than not to stand out:", ", ".join(tuned.visible_names))
print(f"Held-out R²: {1 - tuned.loss / y.var(ddof=0):.3f}\n")

effects = effop.infer(X, y, ["bmi", "bp", "s5"])
print(effects.summary(), end="\n\n")

slope = jax.grad(lambda lam: effop.kfold_loss(X, y, ["bmi", "s5"], lam=0.01, lam_hidden=lam))(1.0)
print(f"The held-out error changes by {slope:+.1f} for a unit more of the hidden penalty.")

figure = Figure(figsize=(9, 2.8), layout="constrained")
left, right = figure.subplots(1, 2)
effop.plot.inclusion(tuned, ax=left).set_title("Which features stand out?")
effop.plot.effects(effects, ax=right).set_title("How much, given all the others?")
path = sys.argv[1] if sys.argv[1:] else "demo.png"
figure.savefig(path, dpi=110)
print(f"The picture is in {path}.")
