"""A regression with hidden blocks, posed as a plain one on stacks (`_blocks/absorber.py`)."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._base.data import Data
from effop._base.guard import guarded
from effop._base.inputs import as_columns
from effop._base.status import first_failure
from effop._blocks.absorber import Absorber, solve_noise, without_absorbed
from effop._fit.solution import Solution, with_origin
from effop._fit.task import Task
from effop._linalg.scaling import is_tame
from effop._systems.base import System
from effop._systems.build import build_system, plain_rows
from effop._systems.dense import Dense
from effop._xla.contract import dot

_COPIES = 4  # of X, as it is centred, fitted and stacked


class Absorbed(eqx.Module):
    """`task` is the plain regression, on the stacks of X and y less their means."""

    task: Task
    absorber: Absorber
    x_mean: Float[Array, " d"]
    y_mean: Float[Array, " t"]
    origin: Any
    status: Int[Array, ""]

    @staticmethod
    def of(task: Task, kept: Float[Array, " n"] | None = None) -> "Absorbed":
        """`kept` stands in for the weights in the fit, where other rows are held out."""
        X, y, weights, origin = task.data
        features = build_system(X, weights, None, task.intercept, y.dtype)
        targets, d = _centred_targets(task), features.d
        features.require_room(
            _COPIES,
            min(d, features.n) + 1,
            "A dense copy of X with the blocks taken out",
            "Pass dummy columns as Categories, or use fewer features.",
        )
        valid = first_failure(
            features.status(), targets.status(), *(block._status(weights) for block in task.absorb)
        )
        # Whatever is left of a column must stand clear of the rounding of the whole column.
        noise = lax.stop_gradient(features.noise + solve_noise(y) * features.norms)

        def stack(features: System, targets: System, blocks: Any, weights: Any) -> Any:
            columns = jnp.hstack([features.dense(), targets.dense()])
            found, rows, status = Absorber.of(
                blocks, weights, task.intercept, task.root, columns, task.accepted_error
            )
            X = without_absorbed(rows[:, :d], found.weights, noise, found.weights == 0)
            return found, X, rows[:, d:].reshape(len(rows), *y.shape[1:]), status

        found, X, y, status = guarded(
            valid == 0, stack, features, targets, task.absorb, weights if kept is None else kept
        )
        data = Data(X, y, found.weights)
        plain = Task(data, task.tikhonov, task.penalties, task.decoupled, False, noise=noise)
        return Absorbed(
            plain, found, _mean(features), _mean(targets), origin, first_failure(valid, status)
        )

    def with_targets(self, task: Task) -> "Absorbed":
        """For a task that differs from the first in y alone."""
        targets = _centred_targets(task)
        valid = first_failure(self.status, targets.status())
        y, status = guarded(valid == 0, lambda a, y: a.stack(y.dense()), self.absorber, targets)
        data = self.task.data._replace(y=y.reshape(len(y), *task.data.y.shape[1:]))
        return dataclasses.replace(
            self,
            task=dataclasses.replace(self.task, data=data),
            y_mean=_mean(targets),
            origin=task.data.origin,
            status=first_failure(valid, status),
        )

    def compressed(self) -> Task:
        """`task` on the rows of one QR factor, which pose the same problem. No derivatives."""
        X, y, weights, _ = lax.stop_gradient(self.task.data)
        d, columns = X.shape[1], jnp.hstack([X, as_columns(y)])
        R = plain_rows(columns, weights, y.dtype).gram_root(jnp.ones(columns.shape[1], y.dtype))
        data = Data(R[:, :d], R[:, d:].reshape(len(R), *y.shape[1:]), None)
        return dataclasses.replace(self.task, data=data)

    def residuals(self, coef: Float[Array, "d *t"]) -> Float[Array, "rows *t"]:
        """The stack of `y − X @ coef`."""
        fit = dot(self.task.data.X, coef)
        return self.task.data.y.reshape(fit.shape) - fit

    def is_tame(self, rows: Bool[Array, " n"]) -> Bool[Array, ""]:
        """Whether a system can read these rows of the stacks: it drops wild ones of weight zero."""
        n, (X, _, weights, _) = len(rows), self.task.data
        return jnp.all(~rows | (weights[:n] > 0) | jnp.all(is_tame(X[:n]), axis=1))

    def completed(self, solution: Solution) -> Solution:
        """The whole model, from the solution of `task` in the shape of y."""
        status = first_failure(self.status, solution.status)

        def model(this: Absorbed, coef: Array) -> Any:
            level, effects = this.absorber.read(this.residuals(coef))
            return (
                coef,
                this.y_mean.reshape(level.shape) + (level - dot(this.x_mean, coef)),
                effects,
            )

        coef, intercept, effects = guarded(status == 0, model, self, solution.coef)
        whole = dataclasses.replace(
            solution, coef=coef, intercept=intercept, absorbed=effects, status=status
        )
        return with_origin(whole, self.origin)


def _centred_targets(task: Task) -> System:
    return Dense.build(
        as_columns(task.data.y), task.data.weights, task.intercept, task.data.y.dtype
    )


def _mean(columns: System) -> Float[Array, " k"]:
    return columns.centre + columns.tail
