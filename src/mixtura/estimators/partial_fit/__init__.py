"""`partial_fit` of the mixture estimators, built on `fitting.online`.

`api` validates a batch, and `update` applies the batch to the persistent `state`. `search` refits
the history of the stream when its distribution changes. `context` holds the inputs of one call.
"""
