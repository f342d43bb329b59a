"""Model selection: the choice of the number of components k and of the covariance structure.

`api` validates the arguments and `driver` runs the stages: `grid_search` fits one candidate for
each structure and k, `refinement` improves the best ones, `nesting` runs them to convergence, and
`table` builds the `Selection`. `scoring` defines the criterion that ranks the models.
"""
