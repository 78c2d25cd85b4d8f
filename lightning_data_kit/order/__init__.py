"""Which samples go where and when: splits, shuffles, samplers and the plan. Pure NumPy, no I/O."""
