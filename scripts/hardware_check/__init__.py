"""What travels in the pack that scripts/pack_hardware_check.py writes. Start at `running.py`.

It needs numpy and the pack's own runtime, and PyTorch for the timings.
"""
