"""Zero-order gradient estimates as autograd Functions. Start with `estimator.py`.

estimator.py  the three formulas, and the loop over the perturbed points
noise.py      makes the points, and sums the directions with their weights
gumbel.py     Gumbel noise
symmetry.py   checks a user's own noise
function.py   the `zero_order` decorator, and the autograd Function
module.py     `ZeroOrderGradientModule`
objective.py  evaluates the user's function, each time from the same state
arguments.py  finds the tensors to perturb
settings.py   checks the settings
locks.py      lets threads share a module

fenchel_young.py has `FenchelYoungLoss`, whose gradient needs no estimate.
"""
