"""The machinery behind `sbnconv.nn`.

`training` picks a route for each call. The usual one is `function`, which runs the primitives of a
`backend` (`portable` or `cuda`) around an `exchange` between ranks. `differentiable` is the same
mathematics in autograd's own operators, for double backward and for the threads of `replicas`.
`local` is torch's BatchNorm, for when there is nothing to synchronise.
"""
