"""minimize(): a loop over a Search."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from zogx._utils import checks
from zogx.search.search import Result, Search, evaluate, stop


def minimize(
    fn: Callable[[Any], Any],
    x0: Any,
    sigma: Any = None,
    *,
    method: str = "auto",
    bounds: Any = None,
    integer: Any = None,
    log_scale: Any = None,
    noisy: bool | None = None,
    population: int | None = None,
    xtol: float | None = None,
    ftol: float | None = None,
    max_evaluations: int | None = None,
    target: float | None = None,
    vectorized: bool = False,
    seed: int | None = None,
    callback: Callable[[Result], Any] | None = None,
    progress: bool = False,
) -> Result:
    """Searches for the point at which ``fn`` is least, from its values alone.

    It is a loop over :class:`Search`, which describes the other arguments and the result.
    On Ctrl-C, or an error in ``fn`` or ``callback``, the exception has the result so far as its
    ``result``.

    Args:
        fn: Takes a point like ``x0``, and returns a number, or None where it fails.
        vectorized: ``fn`` takes many points along a new axis 0, and returns a value for each.
        callback: Gets the result so far after each generation, or each batch of a descent, and
            stops the search by returning True.
        progress: Show a progress bar, which needs tqdm.

    Example:
        >>> result = zogx.minimize(lambda x: (x - 3).abs().sum(), torch.zeros(4), 1.0, target=1e-4)
        >>> result.x.round(decimals=3), result.message
        (tensor([3., 3., 3., 3.]), 'the target was reached')
    """
    for name, function in (("fn", fn), ("callback", callback or fn)):
        if not callable(function):
            raise TypeError(f"{name} must be a function, but is {checks.describe(function)}")
    checks.flag("vectorized", vectorized)
    variables = {"bounds": bounds, "integer": integer, "log_scale": log_scale, "noisy": noisy}
    limits: dict[str, Any] = {
        "xtol": xtol,
        "ftol": ftol,
        "max_evaluations": max_evaluations,
        "target": target,
    }
    search = Search(
        x0, sigma, method=method, population=population, seed=seed, **variables, **limits
    )
    try:
        with _progress_bar(search.max_evaluations, checks.flag("progress", progress)) as bar:
            seen = 0
            while not search.done:
                if vectorized:
                    search.tell(fn(search.ask()))
                else:
                    evaluate(search, fn)
                if bar is not None:
                    bar.set_postfix_str(f"best {search.result.fun:.6g}", refresh=False)
                    bar.update(search.result.nfev - bar.n)
                if callback and (result := search.result).nit > seen:
                    seen = result.nit
                    if callback(result):
                        stop(search, "the callback stopped the search")
    except BaseException as error:
        _attach(search.result, error)
        raise
    return search.result


def _attach(result: Result, error: BaseException) -> None:
    """Gives the exception the result, and a note that its traceback shows from Python 3.11 on."""
    result.message = f"{type(error).__name__} stopped the search"
    if isinstance(getattr(error, "result", result), Result):  # or the name is taken
        vars(error)["result"] = result
    if result.nfev:
        vars(error).setdefault("__notes__", []).append(f"zogx.minimize had found {result}")


def _progress_bar(total: int, shown: bool) -> Any:
    if not shown:
        return contextlib.nullcontext()
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install 'zogx[examples]'") from error
    return tqdm(total=total, unit_scale=True)
