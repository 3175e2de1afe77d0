"""Triton's helpers, in forms that are quick on the host. A step that is not recorded calls them thousands of times."""

from functools import lru_cache

import triton

cdiv, next_power_of_2 = triton.cdiv.fn, triton.next_power_of_2.fn  # without the wrappers that kernels need
constant = lru_cache(None, typed=True)(triton.language.constexpr)  # the same object is found equal without a call
