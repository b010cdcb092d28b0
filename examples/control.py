"""Trains a policy by evolution strategies: `zogx control`, on the CPU and without normalising.

python examples/control.py CartPole-v1
torchrun --standalone --nproc-per-node 2 examples/control.py Swimmer-v5
"""

import runpy
import sys

if __name__ == "__main__":
    is_new = {"--resume", "--play"}.isdisjoint(sys.argv)
    defaults = ["--device", "cpu", *(["--no-normalize"] if is_new else [])]
    sys.argv[1:1] = ["control", *defaults]  # the flags that follow override them
    runpy.run_module("zogx", run_name="__main__")
