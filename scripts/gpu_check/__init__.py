"""The parts of `check_gpu.py`: its inputs, the experiment that it launches, and the baseline."""
