"""A search prices each grid by the rounding that `quantize` will really do."""

import mlx.core as mx
import numpy as np
import pytest
from models import make_model

import mlxq
from mlxq.grid import Grid
from mlxq.solvers.calibrated import output_gain, restore_gain, solve, trial_errors
from mlxq.solvers.hessian import DAMPING


def test_a_calibrated_search_expects_less_harm_than_a_plain_one(tmp_path):
    source = make_model(tmp_path, num_hidden_layers=1)
    calibrated, plain = (
        mlxq.search(source, target_bits=4, method=method, calibration_tokens=1024).predicted_kl
        for method in ("calibrated", "rtn")
    )
    assert calibrated < 0.8 * plain


def test_a_trial_has_the_error_of_the_solver_with_its_gain_restored():
    rng = np.random.default_rng(0)
    weight, x = (mx.array(rng.normal(size=shape), mx.float32) for shape in ((1, 32, 128), (2000, 128)))
    hessian = (x.T @ x)[None]
    solved = solve(weight, hessian, None, Grid(2, 64)).packed
    restored, _ = restore_gain(solved, output_gain(weight, solved, hessian))
    (trial,) = trial_errors(weight, hessian, 64, [2], DAMPING)

    def gain(values):
        return ((values * weight).sum() / mx.square(weight).sum()).item()

    assert gain(weight + trial) == pytest.approx(gain(restored.decode()), abs=0.005)
    assert gain(weight + trial) > gain(solved.decode()) + 0.03
