"""The outcome model: one linear predictor per task, for any likelihood and any method of factor inference.

`fitting.fit_predictor` is the entry point. By default it fits the `ensemble`, whose members use `screening`,
`screened_priors`, `fold_ridge` and `all_features`, and are combined by `stacking`. `second_stage` and
`gaussian_process` add clinical and nonlinear terms, and `panel` approximates the result with a few genes. All of them
take a `problem.RegressionProblem`. The ridge regressions are solved in `solvers` and `conjugate_gradient`. Samples that
are not in memory enter through `likelihood_summary`.

The linear predictor is written η, or `eta`. Prior variances are in squared log odds unless stated otherwise.
"""
