"""Looks inside a model and its training: parameters, gradients, calls and memory."""

from expcore.diagnostics.calls import logged, timed
from expcore.diagnostics.gradients import GradientWatch, gradient_norm, scale_gradient
from expcore.diagnostics.memory import memory_size
from expcore.diagnostics.parameters import parameter_table
from expcore.util.text import format_duration

__all__ = [
    "GradientWatch",
    "format_duration",
    "gradient_norm",
    "logged",
    "memory_size",
    "parameter_table",
    "scale_gradient",
    "timed",
]
