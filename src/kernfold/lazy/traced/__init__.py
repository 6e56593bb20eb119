"""Lazy arrays under torch.compile, torch.export, torch.jit.trace and `kernfold.torch.freeze`.

Calls of the public interface are recorded rather than run. A reduction replays them all within one operator.
"""
